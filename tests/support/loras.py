"""Random LoRAs of each kind that ComfyUI's loader takes."""

from itertools import count

import torch
from safetensors.torch import save_file

from support.shallow import randn

_PAIRS = {
    "kohya": (".lora_up.weight", ".lora_down.weight"),
    "old diffusers": ("_lora.up.weight", "_lora.down.weight"),
    "peft": (".lora_B.weight", ".lora_A.weight"),
    "diffusers": (".lora.up.weight", ".lora.down.weight"),
    "mochi": (".lora_B", ".lora_A"),
    "transformers": (".lora_linear_layer.up.weight", ".lora_linear_layer.down.weight"),
    "qwen": (".lora_B.default.weight", ".lora_A.default.weight"),
}


def layers(rows, columns):
    """For each kind, one layer's tensors by their endings."""
    seeds = count(rows)

    def r(*shape, size=0.1):
        return (randn(*shape, seed=next(seeds)) * size).half()

    alpha = {".alpha": torch.tensor(3.0)}
    plain = {".lora_up.weight": r(rows, 4), ".lora_down.weight": r(4, columns), **alpha}
    loha = {
        f".hada_w{n}_{side}": r(*shape, size=0.3)
        for n in (1, 2)
        for side, shape in (("a", (rows, 4)), ("b", (4, columns)))
    }
    tucker = {key: value.T.contiguous() if key.endswith("a") else value for key, value in loha.items()}
    w1, w2 = {".lokr_w1": r(8, 4)}, {".lokr_w2": r(rows // 8, columns // 4)}
    low1, low2 = (
        {".lokr_w1_a": r(8, 2, size=1), ".lokr_w1_b": r(2, 4)},
        {".lokr_w2_a": r(rows // 8, 5), ".lokr_w2_b": r(5, columns // 4)},
    )
    glora = r(columns, 4), r(4, columns), r(rows, 4), r(4, columns)
    by_row, by_column = {".dora_scale": r(rows, 1) + 1}, {".dora_scale": r(1, columns) + 1}
    return {
        **{name: {up: r(rows, 4), down: r(4, columns)} for name, (up, down) in _PAIRS.items()},
        "alpha": plain,
        "1x1 convolution": {".lora_up.weight": r(rows, 4, 1, 1), ".lora_down.weight": r(4, columns, 1, 1)},
        "locon": {**plain, ".lora_mid.weight": r(4, 4, 1, 1, size=1)},
        "reshaped": {**plain, ".reshape_weight": torch.tensor([rows, columns])},
        "dora by row": plain | by_row,
        "dora by column": plain | by_column,
        "loha": loha | alpha,
        "loha, tucker": tucker | {f".hada_t{n}": r(4, 4, 1, 1, size=1) for n in (1, 2)},
        "loha, dora": loha | alpha | by_row,
        "lokr": w1 | w2 | alpha,
        "lokr, first low": low1 | w2 | alpha,
        "lokr, second low": w1 | low2 | alpha,
        "lokr, both low, dora": low1 | low2 | alpha | by_column,
        "glora": dict(zip((".a1.weight", ".a2.weight", ".b1.weight", ".b2.weight"), glora, strict=True)) | alpha,
        "old glora": dict(zip((".a2.weight", ".a1.weight", ".b2.weight", ".b1.weight"), glora, strict=True)) | alpha,
        "oft": {".oft_blocks": r(rows // 16, 16, 16)},
        "oft, limited": {".oft_blocks": r(rows // 16, 16, 16), **alpha},
        "boft": {".oft_blocks": r(3, rows // 8, 8, 8), ".rescale": r(rows, 1) + 1, **alpha},
        "diff": {".diff": r(rows, columns, size=0.01), ".diff_b": r(rows)},
        "norm": {".w_norm": r(rows, columns, size=0.01), ".b_norm": r(rows)},
        "set": {".set_weight": r(rows, columns, size=0.03)},
    }


def write(path, kind, shapes):
    """`shapes` goes by the layer's name in the file."""
    tensors = {stem + end: one for stem, shape in shapes.items() for end, one in layers(*shape)[kind].items()}
    (save_file if path.suffix == ".safetensors" else torch.save)(tensors, path)
    return path.name
