"""Files from comfy-kitchen's quantisers give stock's numbers."""

import pytest
import torch
from safetensors import safe_open

from comfy_host import our_clip
from support.checks import error
from support.parity import compare, encode, lora
from support.quantised import FORMATS, quantise, quantise_blocks
from support.sparse import save_sparse
from support.stock import fresh_stock

# Stock drops W4A8's offsets, and is then wrong.
AS_STOCK = [format for format in FORMATS if format not in ("w4a8 offsets", "w6a8")]
PROMPT = "a (red:1.3) cat in the snow"


def clips(shallow, name, formats, table=None):
    """(ours, stock's) on a two-block T5 whose table has values only for the most common tokens."""
    with safe_open(shallow.path("t5_bf16"), "pt") as file:
        keys = [key for key in file.keys() if ".block.2." not in key and key != "shared.weight"]  # noqa: SIM118
        state = {key: file.get_tensor(key) for key in keys} | {"shared.weight": file.get_slice("shared.weight")[:2560]}
    state, _ = quantise_blocks(state, *formats)
    state = {key: one.view(torch.uint8) if one.dtype == torch.float8_e8m0fnu else one for key, one in state.items()}
    if table:
        state |= quantise("shared", state["shared.weight"], table)[0]
    rows = {key: 32128 for key in state if key.startswith("shared.") and state[key].ndim == 2}
    name = save_sparse(shallow.folder("text_encoders") / f"{name}.safetensors", state, rows).name
    with torch.inference_mode():
        return our_clip("chroma", name), fresh_stock("chroma", name)


def prompt(clip):
    return encode(clip, PROMPT)


@pytest.mark.parametrize("table", ["fp8", "int8 convrot"])
def test_every_format_in_one_file(new_comfy, shallow, table):
    compare(clips(shallow, f"mixed {table}", AS_STOCK, table), prompt)


def with_lora_on_every_quantised_layer(shallow, name, ours, stock):
    """Stock gets it as for a weight that is not on the device. For one that is, it quantises the sum again."""
    from comfy.model_patcher import LowVramPatch

    layers = stock.cond_stage_model.named_modules()
    stems = {
        f"text_encoders.{stem}": layer._orig_shape for stem, layer in layers if getattr(layer, "_orig_shape", None)
    }
    add_lora = lora(shallow.lora(name, stems=stems), 0.1)
    patches = add_lora(stock).patcher.patches
    assert len(patches) == len(stems) >= 14
    for key in patches:
        stock.patcher.add_weight_wrapper(key, LowVramPatch(key, patches))
    return add_lora(ours), stock


def test_a_lora_on_every_format(new_comfy, shallow):
    ours, stock = clips(shallow, "mixed", AS_STOCK)
    patched = with_lora_on_every_quantised_layer(shallow, "every_format", ours, stock)
    assert error(compare(patched, prompt)[0][0], prompt(ours)[0][0]) > 0.01
