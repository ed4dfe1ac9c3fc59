"""ComfyUI's quantised formats, and a known system prompt, on random weights of the real width.

COMFY/.venv/bin/python benchmarks/quantised.py COMFY FOLDER [PART...] [--rounds 5]
"""

from contextlib import ExitStack

import _testbed  # noqa: F401
import hosted_cases
import hosted_kinds
from hosted_cases import SMALL_VOCABULARY, encode, forget, full_width, generate, ids_of, prompt, written
from kind_parity import LIMIT, error
from measuring import ratio, spread, table, timed

FORMATS = ("", "fp8", "int8_convrot", "mxfp8", "nvfp4_awq", "w4a4", "w4a8")


def formats(options):
    """A new prompt of 64 tokens through four blocks of Qwen3-4B"""
    clips, times, worst = {}, {}, 0
    with ExitStack() as stack:
        for format in FORMATS:
            kind = full_width("z_image", 4, format)
            names = stack.enter_context(written(kind))
            ours = [hosted_kinds.ours(kind, names, precision=precision) for precision in ("auto", "fast")]
            clips[format] = [*ours, hosted_kinds.stock(kind, names)]
            for clip in clips[format]:
                clip.clip_layer(-1)  # so that all compute every block
                encode(clip, "warm")
        for seed in range(options.rounds):
            for format, three in clips.items():
                forget()
                seconds, results = zip(*(timed(encode, clip, prompt(seed, 56)) for clip in three), strict=True)
                assert results[0][0][0].shape[1] == 64
                times.setdefault(format, []).append(seconds)
                worst = max(worst, error(results[0], results[2]))
    rows = []
    for format, rounds in times.items():
        auto, fast, stock = zip(*rounds, strict=True)
        rows.append([format or "bf16", spread(auto), ratio(stock, auto), ratio(stock, fast)])
    table(["Format", "`auto`, s", "Stock over `auto`", "Stock over `fast`"], rows)
    print(f"Largest error of a token: {worst:.0e}")
    assert worst <= LIMIT


def system_prompt(options):
    """Seconds to the first token, for an idea of 20 tokens behind a system prompt of 500, on four blocks in int8"""
    rows = []
    for name in ("z_image", "qwen35_9b"):
        kind = full_width(name, 4, "int8_convrot", vocab_size=SMALL_VOCABULARY)
        with written(kind) as names:
            clip, unknown, known = hosted_kinds.ours(kind, names), [], []
            generate(clip, ids_of(0, 20), 1)
            for seed in range(options.rounds):
                forget()
                for number, times in enumerate((unknown, known)):
                    times.append(timed(generate, clip, ids_of(seed, 500) + ids_of(1000 + number, 20), 1)[0])
        rows.append([name, spread(unknown), spread(known), ratio(known, unknown)])
    table(["Model", "A new system prompt", "A known one", "Share"], rows)


if __name__ == "__main__":
    parts = formats, system_prompt
    hosted_cases.run_parts(hosted_cases.parser(__doc__, parts).parse_args(), parts)
