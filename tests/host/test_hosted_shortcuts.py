"""The exact shortcuts through stock's classes: stock's numbers, from less arithmetic."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import hosted_kinds
from support import hosted
from support.parity import assert_same

PROMPT = "a red fox sleeps in deep snow beside a wooden sign, under a pale winter sun, painted in oil on linen"


def share(kind, clips, text=PROMPT, input="text", seed=0):
    """Our linear layers' arithmetic over stock's, for the same result."""
    results, counts = [], []

    def count(layer, inputs, output):
        if isinstance(layer, torch.nn.Linear):
            counts[-1] += output.numel() * layer.in_features

    for clip in clips:
        counts.append(0)
        with torch.nn.modules.module.register_module_forward_hook(count):
            results.append(hosted_kinds.use(kind, clip, input, text, seed))
    assert_same(*results)
    return counts[0] / counts[1]


def warmed(name, clips):
    """The checks at first use do arithmetic of their own."""
    kind = hosted_kinds.KINDS[name]
    hosted_kinds.use(kind, clips[0], "text", "x")
    hosted.restart()
    return kind


@pytest.mark.parametrize(("name", "weights"), [("wan", "streamed"), ("wan", "stock"), ("ltx2", "streamed")])
def test_padding_that_is_zeroed_or_dropped_is_not_computed(new_comfy, name, weights):
    with hosted.pair(name, weights) as clips:
        assert share(warmed(name, clips), clips) < 0.2


def test_no_block_above_the_highest_in_use(new_comfy):
    with hosted.pair("klein_vl_8b") as clips:
        assert share(warmed("klein_vl_8b", clips), clips) == pytest.approx(27 / 36, abs=0.01)


@pytest.mark.parametrize(("name", "weights"), [("qwen_image", "stock"), ("minimax", "streamed")])
def test_an_edit_behind_an_image_computes_only_the_new_rows(new_comfy, name, weights):
    with hosted.pair(name, weights) as clips:
        kind = warmed(name, clips)
        assert share(kind, clips, input="image") > 0.9
        assert share(kind, clips, PROMPT + ", at dusk", "image") < 0.3
        assert share(kind, clips, "a grey" + PROMPT[5:], "image", seed=2) > 0.4  # another image of the same size
        assert share(kind, clips, PROMPT[:-9], "image") < 0.3


def test_the_kept_rows_stay_within_their_cap(new_comfy):
    from triptych.engine import cache

    with hosted.pair("lumina2") as clips, mock.patch.object(cache, "ROWS_CAP", 2 << 20):
        kind = warmed("lumina2", clips)
        for first in "abcdef":
            share(kind, clips, f"{first} {PROMPT}")
        assert 0 < sum(past.nbytes for _, past in cache.CACHE.rows.items()) <= 2 << 20
        assert share(kind, clips, f"f {PROMPT}.") < 0.3 and share(kind, clips, f"a {PROMPT}.") > 0.9


def test_a_shortcut_that_fails_its_check_is_not_taken(new_comfy):
    """As if ComfyUI had changed how its decoder goes on from earlier rows."""
    from triptych.host.hosted.shortcuts import agreement
    from triptych.host.hosted.shortcuts import decoder as decoder_shortcuts

    from_row = decoder_shortcuts._from_row

    def from_position_zero(given, start):
        rest = from_row(given, start)
        return {**rest, "position_ids": rest["position_ids"] - start}

    with (
        mock.patch.object(decoder_shortcuts, "_from_row", from_position_zero),
        mock.patch.dict(agreement._verdicts, clear=True),
        hosted.pair("lumina2") as clips,
    ):
        kind = warmed("lumina2", clips)
        assert share(kind, clips) >= 1 and share(kind, clips, PROMPT + ".") >= 1


def test_a_model_that_generates_inside_its_encode_keeps_its_positions(new_comfy):
    with hosted.pair("ace15") as clips:
        share(hosted_kinds.KINDS["ace15"], clips, hosted_kinds.PROMPTS[1])


def test_a_root_that_chooses_a_layer_for_each_of_its_calls(new_comfy):
    with hosted.pair("ace15") as clips:
        for clip in clips:
            clip.clip_layer(-2)
        kind = hosted_kinds.KINDS["ace15"]
        share(replace(kind, options={**kind.options, "generate_audio_codes": False}), clips, "a slow song")
