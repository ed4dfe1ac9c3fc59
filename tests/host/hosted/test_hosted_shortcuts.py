"""The exact shortcuts through stock's classes: stock's numbers, from less arithmetic."""

from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

import hosted_kinds
from kind_parity import LIMIT, error
from support import hosted

PROMPT = "a red fox sleeps in deep snow beside a wooden sign, under a pale winter sun, painted in oil on linen"


class Arithmetic(TorchFunctionMode):
    """Of the linear layers. The logits are left out, since a thin model has the real vocabulary."""

    total = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and len(args[1]) < 100_000:
            self.total += args[0].numel() * len(args[1])
        return function(*args, **(kwargs or {}))


def share(kind, clips, text=PROMPT, input="text", seed=0, length=3):
    """Our linear layers' arithmetic over stock's, for the same result."""
    results, counts = [], []
    for clip in clips:
        with Arithmetic() as counted:
            results.append(hosted_kinds.use(kind, clip, input, text, seed, length))
        counts.append(counted.total)
    assert error(*results) <= LIMIT
    return counts[0] / counts[1]


def warmed(name, clips):
    """The checks at first use do arithmetic of their own."""
    kind = hosted_kinds.KINDS[name]
    hosted_kinds.use(kind, clips[0], "text", "x")
    hosted.restart()
    return kind


@pytest.mark.parametrize(
    ("name", "weights"),
    [("wan", "streamed"), ("wan", "stock"), ("ltx2", "streamed"), ("ltx2_gemma4_one_file", "streamed")],
)
def test_padding_that_is_zeroed_or_dropped_is_not_computed(new_comfy, name, weights):
    with hosted.pair(name, weights) as clips:
        assert share(warmed(name, clips), clips) < 0.2


def test_no_block_above_the_highest_in_use(new_comfy):
    with hosted.pair("klein_vl_8b") as clips:
        assert share(warmed("klein_vl_8b", clips), clips) == pytest.approx(27 / 36, abs=0.01)


@pytest.mark.parametrize(
    ("name", "weights"), [("qwen_image", "stock"), ("minimax", "streamed"), ("qwen35_2b", "streamed")]
)
def test_an_edit_behind_an_image_computes_only_the_new_rows(new_comfy, name, weights):
    with hosted.pair(name, weights) as clips:
        kind = warmed(name, clips)
        assert share(kind, clips, input="image") > 0.9
        assert share(kind, clips, PROMPT + ", at dusk", "image") < 0.3
        assert share(kind, clips, "a grey" + PROMPT[5:], "image", seed=2) > 0.4  # another image of the same size
        assert share(kind, clips, PROMPT[:-9], "image") < 0.3


def test_the_kept_rows_stay_within_their_cap(new_comfy):
    from triptych.engine import cache

    with hosted.pair("lumina2") as clips, mock.patch.object(cache, "PREFIX_CAP", 2 << 20):
        kind = warmed("lumina2", clips)
        for first in "abcdef":
            share(kind, clips, f"{first} {PROMPT}")
        assert 0 < sum(past.nbytes for _, past in cache.CACHE.prefixes.items()) <= 2 << 20
        assert share(kind, clips, f"f {PROMPT}.") < 0.3 and share(kind, clips, f"a {PROMPT}.") > 0.9


def test_a_shortcut_that_fails_its_check_is_not_taken(new_comfy):
    """As if ComfyUI had changed how its decoder goes on from earlier rows."""
    from triptych.host.hosted.shortcuts import agreement, kv_cache

    from_row = kv_cache._from_row

    def from_position_zero(given, start):
        rest = from_row(given, start)
        return {**rest, "position_ids": rest["position_ids"] - start}

    with (
        mock.patch.object(kv_cache, "_from_row", from_position_zero),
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


@pytest.mark.parametrize("name", ["z_image", "qwen3vl_8b", "qwen35_2b", "gemma4_e2b", "gemma4_12b", "gemma3_4b"])
def test_generation_reuses_a_known_start(new_comfy, name):
    with hosted.pair(name) as clips:
        kind, system = warmed(name, clips), PROMPT * 4
        assert share(kind, clips, f"{system} a fox", "generate", length=2) > 0.8
        assert share(kind, clips, f"{system} a boat at sea", "generate", seed=1, length=4) < 0.4
        assert share(kind, clips, f"{system} a boat at sea", "generate", seed=3, length=4) < 0.4
        assert not clips[0].stats.notices


@pytest.mark.parametrize(
    ("name", "second"),
    [("qwen35_2b", "what is in here"), ("gemma4_12b", "what is this"), ("gemma4_e2b", "what is this")],
)
def test_generation_reuses_a_known_image(new_comfy, name, second):
    """Gemma 4 puts the text before the image, whose rows then change with it."""
    with hosted.pair(name) as clips:
        kind = warmed(name, clips)
        share(kind, clips, "what is this", "generate image", length=1)
        assert share(kind, clips, second, "generate image", length=2) < 0.6
        assert share(kind, clips, second, "generate image", seed=2, length=1) > 0.6  # another image


@pytest.mark.parametrize("name", ["z_image", "qwen35_2b"])
def test_a_long_prompt_never_holds_the_scores_of_all_its_pairs(new_comfy, name):
    class Scores(TorchFunctionMode):
        tallest = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.softmax:
                self.tallest = max(self.tallest, args[0].shape[-2])
            return function(*args, **(kwargs or {}))

    with hosted.pair(name) as clips:
        kind, results, seen = warmed(name, clips), [], []
        for clip in clips:
            with Scores() as scores:
                results.append(hosted_kinds.use(kind, clip, "text", " ".join([PROMPT] * 25)))
            seen.append(scores.tallest)
    assert error(*results) <= LIMIT
    assert seen[0] == 256 and seen[1] > 512


def test_a_pass_on_the_cpu_keeps_no_tensor_for_each_layer(new_comfy):
    """Each would pin the freed memory around it, so that a long prompt's memory grew with the model's depth."""
    from triptych.host.hosted import passes

    with (
        hosted.pair("lumina2") as clips,
        mock.patch.object(passes, "check_result", wraps=passes.check_result) as check,
    ):
        for clip in clips:
            clip.encode_from_tokens_scheduled(clip.tokenize("a fox in no other test"))
    totals = [total for call in check.call_args_list for total in call.args[2].values()]
    assert totals and not any(map(torch.is_tensor, totals))
