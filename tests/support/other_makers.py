"""Files as other libraries and the makers of some models write them, each with the values that it stands for."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
import transformers as hf

from support.tiny import randomise

BITSANDBYTES = {
    "nf4 double": {"quant_type": "nf4", "compress_statistics": True},
    "nf4": {"quant_type": "nf4"},
    "fp4 double, blocks of 128": {"quant_type": "fp4", "compress_statistics": True, "blocksize": 128},
    "nf4 stored as bf16": {"quant_type": "nf4", "quant_storage": torch.bfloat16},
}


def bitsandbytes_4bit(stem, weight, **options):
    """(the layer's tensors, bitsandbytes' own decoding of them)"""
    from bitsandbytes import functional

    packed, state = functional.quantize_4bit(weight, **options)
    tensors = {f"{stem}.weight.{name}": tensor.clone() for name, tensor in state.as_dict(packed=True).items()}
    return tensors | {f"{stem}.weight": packed}, functional.dequantize_4bit(packed, state).float()


def bitsandbytes_int8(stem, weight):
    import bitsandbytes

    layer = bitsandbytes.nn.Linear8bitLt(*weight.shape[::-1], bias=False, has_fp16_weights=False)
    layer.load_state_dict({"weight": weight})
    tensors = layer.to("cpu").state_dict(prefix=f"{stem}.")
    return tensors, bitsandbytes.functional.int8_vectorwise_dequant(tensors[f"{stem}.weight"], tensors[f"{stem}.SCB"])


def block_fp8(stem, weight, block=(128, 128), scale_format="float"):
    """By transformers, which takes only whole blocks. So a matrix is filled up with zeros, and cut again."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantiser = SimpleNamespace(quantization_config=SimpleNamespace(weight_block_size=block, scale_fmt=scale_format))
    (rows, columns), (height, width), key = weight.shape, block or weight.shape, f"{stem}.weight"
    tensors = Fp8Quantize(quantiser).convert({key: F.pad(weight, (0, -columns % width, 0, -rows % height))})
    values = Fp8Dequantize(quantiser)._dequantize_one(tensors[key], tensors[f"{key}_scale_inv"], torch.float32)
    return tensors | {key: tensors[key][:rows, :columns].contiguous()}, values[:rows, :columns].contiguous()


def quantised(state, quantise):
    """(the file's tensors, a state of the values that they stand for). Tables and the output layer stay as they are."""
    tensors, values = dict(state), dict(state)
    for key, weight in state.items():
        if weight.ndim == 2 and not any(word in key for word in ("embed", "shared", "bias", "lm_head")):
            layer, values[key] = quantise(key.removesuffix(".weight"), weight)
            tensors |= layer
    return tensors, values


def as_gmp(state, which, endings=("theta", "r")):
    """Each row of these matrices as a direction of any length, and a length with either sign."""
    result, seeded = dict(state), torch.Generator().manual_seed(0)
    for key in [key for key in state if which in key and state[key].ndim == 2]:
        weight, stem = result.pop(key).float(), key.removesuffix("weight")
        factors = torch.randn(len(weight), 1, generator=seeded)
        result[stem + endings[0]] = weight * factors
        result[stem + endings[1]] = weight.norm(dim=1, keepdim=True) * factors.sign()
    return result


class DistillT5(torch.nn.Module):
    """The model of "Scaling Down Text Encoders of Text-to-Image Diffusion Models", thin and with random weights."""

    def __init__(self, width=64, depth=2):
        super().__init__()
        sizes = {"d_model": width, "d_ff": 96, "num_heads": 2, "num_layers": depth, "feed_forward_proj": "gated-gelu"}
        self.encoder = hf.T5EncoderModel(hf.T5Config(**sizes))
        first, second = (torch.nn.Linear(inputs, 4096, bias=False) for inputs in (width, 4096))
        self.final_projection = torch.nn.Sequential(first, torch.nn.ReLU(), torch.nn.Dropout(0.1), second)
        randomise(self)

    def forward(self, ids, mask=None):
        return self.final_projection(self.encoder(torch.as_tensor(ids), mask).last_hidden_state)

    def state(self, outer="encoder.", without="embed_tokens"):
        """With or without the outer `encoder.`, and without one of the token table's two names."""
        inner = {outer + key: one.clone() for key, one in self.encoder.state_dict().items() if without not in key}
        return inner | self.final_projection.state_dict(prefix="final_projection.")
