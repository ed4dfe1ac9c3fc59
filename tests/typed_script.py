"""A user's script with every public name. test_wheel.py runs it, and checks it with `mypy --strict`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from typing_extensions import assert_type

import triptych
from triptych import Comparison, Conditioning, EncodedSet, Encoder, Pipeline


def main(source: str, folder: str) -> None:
    assert_type(triptych.__version__, str)
    encoder = assert_type(triptych.load(source, device="cpu", revision=None), Encoder)
    ids = assert_type(encoder.tokenize("a fox"), list[int])
    assert_type(encoder.hidden_states([ids]), torch.Tensor)
    slider = assert_type(triptych.make_slider(encoder, "at night", ["at noon"], "night.gguf"), Path)
    changed = assert_type(encoder.blend(encoder, 0.5).at_layer(-2).steer(slider), Encoder)
    assert_type(encoder.save("copy.safetensors"), list[Path])
    assert_type(encoder.release(), int)
    try:
        assert_type(encoder.lora("absent.safetensors", 0.8), Encoder)
    except triptych.TriptychError as error:
        print(error)

    pipeline = assert_type(triptych.combine("raw", changed), Pipeline)
    result = assert_type(pipeline.encode("a (red:1.2) fox"), Conditioning)
    assert_type(pipeline.encode_many(["a fox"]), Iterator[Conditioning])
    assert_type(pipeline.release(), int)
    assert_type(result.cond, torch.Tensor)
    assert_type(result.pooled, torch.Tensor | None)
    assert_type(result.notices, list[str])
    result.save(Path("fox.safetensors"), torch.bfloat16)
    print(assert_type(Conditioning.load("fox.safetensors"), Conditioning))

    comparison = assert_type(triptych.compare(encoder, "copy.safetensors", "a fox"), Comparison)
    assert_type(comparison.error, float)
    rows = EncodedSet(folder)
    assert_type(rows.collate([rows[0]]), dict[str, Any])


def only_checked(pipeline: Pipeline, result: Conditioning, comparison: Comparison, pipe: object) -> None:
    """Calls that need more than one small encoder, and mistakes. A `type: ignore` that is not needed is an error."""
    assert_type(pipeline.for_diffusers(pipe, ["a fox"], "blurry"), dict[str, Any])
    assert_type(result.to_diffusers(result), dict[str, torch.Tensor])
    assert_type(comparison.plot("drift.png"), Path)
    triptych.lode("a.safetensors")  # type: ignore[attr-defined]
    triptych.load("a.safetensors", revision=3)  # type: ignore[arg-type]
    pipeline.encode(["a fox"])  # type: ignore[arg-type]


if __name__ == "__main__":
    main(*sys.argv[1:])
