"""The arithmetic of one new prompt through Triptych Load CLIP, beside stock's. It needs no quiet machine.

COMFY/.venv/bin/python benchmarks/hosted_arithmetic.py COMFY FOLDER [CASE...] [--weights streamed]

Counts the operations of matrix products, convolutions and attention with torch's FlopCounterMode, for a prompt that
follows two others, so that any check at first use is behind it. Every word differs from theirs; the image is the same.
Each model has its real width and vision tower. It is counted with one block and with two, and since every further block
costs the same, the count at the real depth follows. Klein taps blocks by number, so it is counted at its real depth and
thin instead: it has nothing but blocks, so the ratio holds at any width.
"""

import argparse
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

import _testbed  # noqa: F401
import comfy_host
import hosted_cases
import hosted_kinds
from hosted_cases import REAL_DEPTH, encode, prompt, prompt_of_length
from kind_parity import LIMIT, empty_cache, error, release

# name: (what is encoded, how the prompt for a seed is made, the image's seed)
CASES = {
    "ltx2": ("30 tokens", lambda clip, seed: prompt_of_length(clip, seed, 30), None),
    "wan": ("45 tokens", lambda clip, seed: prompt_of_length(clip, seed, 45), None),
    "qwen_image": ("20 new words behind a 384-pixel image", lambda clip, seed: prompt(seed, 20), 0),
    "minimax": ("20 new words behind a 384-pixel image", lambda clip, seed: prompt(seed, 20), 0),
    "klein": ("45 words", lambda clip, seed: prompt(seed, 45), None),
}
# torch has no formula for these.
_FORMULAS = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: (
        lambda q, k, v, *_, **__: sdpa_flop_count(q, (*q[:2], *k[2:]), (*q[:2], *v[2:]))
    ),
    torch.ops.aten.addmm_: lambda _, left, right, *__, **___: 2 * left[0] * left[1] * right[1],
    torch.ops.mkldnn._linear_pointwise: lambda left, right, *_, **__: 2 * left[0] * left[1] * right[0],
}


def _counted(clip, text, image):
    with FlopCounterMode(display=False, custom_mapping=_FORMULAS) as counter:
        result = encode(clip, text, image)
    return counter.get_total_flops(), result


def count(name, kind, weights):
    """(stock's operations, ours)"""
    _, make_prompt, image = CASES[name]
    with hosted_kinds.thin(kind) as names, empty_cache():
        clip = hosted_kinds.stock(kind, names)
        *earlier, text = (make_prompt(clip, seed) for seed in range(3))
        stock, expected = _counted(clip, text, image)
        del clip
        release()
        clip = hosted_kinds.ours(kind, names, weights)
        for other in earlier:
            _counted(clip, other, image)  # the counter changes how resizing rounds, which would make the image another
        ours, result = _counted(clip, text, image)
    release()
    assert (found := error(result, expected)) <= LIMIT, f"{name} is {found:.1e} from stock"
    return stock, ours


def count_at_real_depth(name, weights):
    if name == "klein":
        return count(name, hosted_kinds.KINDS[name], weights)
    counts = []
    for depth in (1, 2):
        kind = hosted_cases.full_width(name, depth)
        counts.append(count(name, kind, weights))
        hosted_kinds.remove(kind)
    return tuple(one + (two - one) * (REAL_DEPTH[name] - 1) for one, two in zip(*counts, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comfy", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--weights", choices=("streamed", "stock"), default="streamed")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"no case is called {', '.join(sorted(unknown))}")
    hosted_kinds.start(arguments.comfy, arguments.folder)
    comfy_host.import_pack()
    print("| Model | Work | Stock, GFLOP | Ours, GFLOP | Stock over ours |\n|---|---|---|---|---|")
    for name in arguments.cases or CASES:
        stock, ours = count_at_real_depth(name, arguments.weights)
        print(
            f"| {name} | {CASES[name][0]} | {stock / 1e9:,.0f} | {ours / 1e9:,.0f} | {stock / ours:.2f} |", flush=True
        )


if __name__ == "__main__":
    main()
