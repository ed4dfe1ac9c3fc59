"""Leave out padding that is masked and then zeroed, as Wan's is, or dropped, as LTX-2's is."""

import copy
import json
from pathlib import Path
from typing import Any

import comfy.text_encoders.t5
import torch
import torch.nn.functional as F
from comfy.sd1_clip import SDClipModel

from .agreement import TinyOperations, agrees, same, with_random_weights
from .decoder import known_decoder, may_drop_padding
from .sequences import runs_stocks_forward

_TINY_T5 = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "num_layers": 2, "vocab_size": 16}
_LTX = "comfy.text_encoders.lt.LTXAVTEModel.encode_token_weights"


def _is_pad(token: Any, pad: int) -> bool:
    return isinstance(token, int) and token == pad


def without_trailing_padding(encoder: Any, sequences: list[list[Any]]) -> Any:
    """Stand in for the encoder's `forward`. Only what follows an end token is sure to be masked."""
    pad, end, length = encoder.special_tokens["pad"], encoder.special_tokens.get("end"), len(sequences[0])
    rows = 1
    for sequence in sequences:
        if not all(isinstance(token, int) for token in sequence) or end not in sequence or end == pad:
            return SDClipModel.forward(encoder, sequences)
        rows = max(rows, sequence.index(end) + 1)
    hidden, pooled, *extras = SDClipModel.forward(encoder, [sequence[:rows] for sequence in sequences])
    masks = [{name: F.pad(mask, (0, length - rows)) for name, mask in extra.items()} for extra in extras]
    return F.pad(hidden, (0, 0, 0, length - rows)), pooled, *masks


def _trailing_padding_check() -> bool:
    config = json.loads(Path(comfy.text_encoders.t5.__file__).with_name("umt5_config_xxl.json").read_text("utf-8"))
    tiny = SDClipModel(
        textmodel_json_config=config | _TINY_T5,
        dtype=torch.float32,
        model_class=comfy.text_encoders.t5.T5,
        special_tokens={"end": 1, "pad": 0},
        enable_attention_masks=True,
        zero_out_masked=True,
        return_attention_masks=True,
        model_options={"custom_operations": TinyOperations},
    )
    sequences = [[5, 6, 7, 1, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0, 0, 0]]
    with_random_weights(tiny)
    return same(without_trailing_padding(tiny, sequences), SDClipModel.forward(tiny, sequences))


def zeroes_its_padding(module: Any) -> bool:
    if not runs_stocks_forward(module) or type(module.transformer) is not comfy.text_encoders.t5.T5:
        return False
    return module.enable_attention_masks and module.zero_out_masked and agrees("T5's padding", _trailing_padding_check)


class _FixedStates(torch.nn.Module):
    """Stands for LTX-2's language model: a token's hidden states depend on its id alone, and 0 is masked."""

    def encode_token_weights(self, chunks: list[list[tuple[int, float]]]) -> Any:
        ids = torch.tensor([token for token, _ in chunks[0]])
        table = torch.randn(3, 8, 4, generator=torch.Generator().manual_seed(0))
        return table[None, :, ids], None, {"attention_mask": (ids != 0).long()[None]}


def _drops_leading_padding(root: Any) -> bool:
    stub = copy.copy(root)
    vars(stub).update(execution_device=torch.device("cpu"), compat_mode=False)
    vars(stub)["_modules"] = {"gemma3_12b": _FixedStates(), "text_embedding_projection": torch.nn.Identity()}
    key, words = getattr(root, "text_encoder_key", "gemma3_12b"), [(3, 1.0), (5, 1.0)]
    padded, bare = (type(root).encode_token_weights(stub, {key: [pads + words]}) for pads in ([(0, 1.0)] * 3, []))
    return same(bare, padded)


def without_leading_padding(root: Any, tokens: Any) -> tuple[Any, int]:
    """Return LTX-2's tokens with no padding, and the position of the first of them."""
    encode = getattr(type(root), "encode_token_weights", None)
    if encode is None or f"{encode.__module__}.{encode.__qualname__}" != _LTX or not isinstance(tokens, dict):
        return tokens, 0
    encoder, key = root.gemma3_12b, getattr(root, "text_encoder_key", "gemma3_12b")
    decoder = known_decoder(encoder) if runs_stocks_forward(encoder) and encoder.enable_attention_masks else None
    if decoder is None or not may_drop_padding(decoder):
        return tokens, 0
    chunks, pad = tokens.get(key, ()), encoder.special_tokens["pad"]
    if len(chunks) != 1 or any(pair[1] != 1.0 for pair in chunks[0]):
        return tokens, 0
    pads = next((row for row, pair in enumerate(chunks[0]) if not _is_pad(pair[0], pad)), 0)
    if not agrees((_LTX, root.text_projection_type), lambda: _drops_leading_padding(root)):
        return tokens, 0
    return {**tokens, key: [chunks[0][pads:]]}, pads
