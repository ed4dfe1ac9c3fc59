"""A Qwen3 with random weights, as a GGUF of any common type that llama.cpp also runs."""

import zlib
from functools import cache

import gguf
import numpy as np

import random_files

# The byte of a block's fp16 scale and, if it has an fp16 minimum after that, the ratio that centres the values.
SCALES = {
    "Q8_0": (0, None),
    "Q6_K": (208, None),
    "Q5_K": (0, 15.5),
    "Q5_1": (0, -15.5),
    "Q5_0": (0, None),
    "Q4_K": (0, 7.5),
    "Q4_1": (0, -7.5),
    "Q4_0": (0, None),
    "IQ4_NL": (0, None),
    "IQ4_XS": (0, None),
    "Q3_K": (108, None),
    "Q2_K": (80, 1.5),
}
# A token for each byte. llama.cpp always computes logits too, which costs next to nothing with so few.
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
_POOL = 4093  # blocks; a prime, so that the rows of a matrix differ
_DEVIATION = 0.02


def model(depth, name="Qwen3-4B"):
    return random_files.architecture(name, depth=depth, vocab=len(TOKENS))


@cache
def _pool(kind):
    """Random blocks, and their values as the gguf library decodes them."""
    random = np.random.default_rng(0)
    if kind == "F16":
        halves = (random.standard_normal((_POOL, 256)) * _DEVIATION).astype(np.float16)
        return halves.view(np.uint8), halves.astype(np.float32)
    ggml, (at, minimum) = gguf.GGMLQuantizationType[kind], SCALES[kind]
    blocks = random.integers(0, 256, (_POOL, gguf.GGML_QUANT_SIZES[ggml][1]), dtype=np.uint8)

    def with_scale(scale):
        # Of either sign: weights with a mean would drown every error in one huge direction.
        scales = scale * random.uniform(0.5, 1.5, _POOL) * random.choice([-1, 1], _POOL)
        halves = np.outer(scales, [1] if minimum is None else [1, minimum])
        blocks[:, at : at + 2 * halves.shape[1]] = halves.astype(np.float16).view(np.uint8)
        return gguf.dequantize(blocks, ggml)

    return blocks, with_scale(_DEVIATION / with_scale(1.0).std())


def _tensor(architecture, name, kind):
    shape, random = architecture.shape(name), np.random.default_rng(zlib.crc32(name.encode()))
    if len(shape) == 1:
        return random.normal(1, 0.1, shape).astype(np.float32)
    blocks, values = _pool(kind)
    chosen = random.integers(0, _POOL, shape[0] * shape[1] // values.shape[1])
    return blocks[chosen].reshape(shape[0], -1)


def write(path, architecture, kind):
    depth, unfinished = architecture.depth, path.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, "qwen3")
    writer.add_block_count(depth)
    writer.add_context_length(4096)
    writer.add_embedding_length(architecture.width)
    writer.add_feed_forward_length(architecture.ffn)
    writer.add_head_count(architecture.heads)
    writer.add_head_count_kv(architecture.kv_heads)
    writer.add_key_length(architecture.head_size)
    writer.add_value_length(architecture.head_size)
    writer.add_layer_norm_rms_eps(architecture.eps)
    writer.add_rope_freq_base(architecture.rope_theta)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(TOKENS)
    writer.add_token_types([gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * 256])
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, depth)
    for name in architecture.parameters:
        data = _tensor(architecture, name, kind)
        ggml = gguf.GGMLQuantizationType[kind] if data.ndim == 2 else None
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=ggml)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.replace(path)
