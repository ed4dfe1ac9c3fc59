"""GGUF files by the gguf library's own writer and name table."""

import gguf
import numpy as np
import torch

Type = gguf.GGMLQuantizationType


def write(path, architecture, tensors, extend=lambda writer: None, **options):
    """A tensor is an array, or (bytes, type)."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    extend(writer)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (np.ascontiguousarray(tensor), None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def names(architecture, state):
    """{GGUF name: Hugging Face name}"""
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(kind, 8)
    return {name: key for key in state if (name := table.get_name(key, try_suffixes=(".weight", ".bias")))}


def random_blocks(kind, shape, seed=0):
    """Valid bytes of any type, with values of a usual size. The library cannot quantise to most of them."""
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    generator = np.random.default_rng(seed)
    pool = generator.integers(0, 256, (4096, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(pool, kind)).max(1)
    pool = pool[(peaks > 0.002) & (peaks < 0.3)]
    blocks = pool[generator.integers(0, len(pool), shape[0] * shape[1] // elements)].reshape(shape[0], -1)
    return blocks, torch.from_numpy(gguf.dequantize(blocks, kind))


def write_vector(path, directions):
    tensors = {f"direction.{n}": vector.numpy() for n, vector in directions.items()}
    return write(path, "controlvector", tensors, lambda writer: writer.add_string("controlvector.model_hint", "test"))
