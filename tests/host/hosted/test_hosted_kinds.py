"""Triptych Load CLIP against stock's loaders, on a part of what benchmarks/hosted_parity.py runs."""

import pytest
import torch

from hosted_kinds import KINDS, PROMPTS
from kind_parity import Step, check, error

_LORA = [Step(), Step(change="lora")]
_WEIGHTED = Step(text=PROMPTS[0])


def assert_as_stock(name, steps=None, weights="streamed", held_by=None):
    report = check(KINDS[name], weights, steps)
    assert not report.failures, "\n".join(report.failures)
    assert report.weights == (held_by or weights)
    return report


def test_masked_padding_weights_clip_skip_and_a_lora(comfy):
    assert_as_stock("wan")


def test_two_files_and_a_clip_without_its_projection(comfy):
    assert_as_stock("hunyuan_video", [_WEIGHTED, Step("image embeds")])


def test_an_edit_behind_an_image(comfy):
    assert_as_stock("qwen_image", [Step("image"), Step("image", text="a boat on the lake")])


def test_token_tags_belong_to_their_own_image(new_comfy):
    assert_as_stock("minimax", [Step("image"), Step("image", seed=1), Step("image"), Step("video")])


def test_a_lora_on_quantised_weights(new_comfy):
    assert_as_stock("wan_fp8_scaled", _LORA)


def test_generation_and_a_lora_on_stocks_weights(new_comfy):
    assert_as_stock("lumina2", [Step("generate", seed=1, length=2), *_LORA], weights="stock")


def test_ltx_2_with_a_checkpoint(new_comfy):
    assert_as_stock("ltx2", [Step()])


def test_gemma_4_hears(new_comfy):
    assert_as_stock("gemma4_e2b", [Step("generate audio", length=0)])


def test_linear_attention_generates_from_an_image(new_comfy):
    assert_as_stock("qwen35_2b", [Step("generate image", length=3)])


def test_a_model_that_generates_while_it_encodes(new_comfy):
    assert_as_stock("minimax_music_pruned", [Step()])


def test_experts_go_to_stocks_weights_with_a_notice(new_comfy):
    report = assert_as_stock("lens", [Step()], held_by="stock")
    assert any("not streamed" in notice for notice in report.notices)


def test_the_comparison_sees_one_small_token_among_large_ones():
    stock = torch.tensor([[[1000.0, 0.0], [0.0, 0.01]]])
    assert error([stock * torch.tensor([[1.0], [1.01]])], [stock]) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("extras", [{}, {"mask": torch.tensor([1, 1])}, {"mask": torch.tensor([1.0, 0.0])}])
def test_the_comparison_sees_a_wrong_extra_output(extras):
    with pytest.raises(AssertionError, match="mask"):
        error(extras, {"mask": torch.tensor([1, 0])})
