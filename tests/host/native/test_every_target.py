"""Each target against stock, through that target's own encode node."""

import pytest
import torch

from comfy_host import our_clip, run
from support.checks import assert_close, error
from support.parity import LONG, WEIGHTED, both, compare, encode, lora, node, text
from support.targets import CASES, briefly_padded, label
from triptych import TriptychError
from triptych.configs.recipes import TARGETS

SIZES = {"width": 1024, "height": 768}
OWN_NODES = {
    "sdxl": node(
        "CLIPTextEncodeSDXL", **SIZES, crop_w=0, crop_h=0, target_width=8, target_height=8, text_g=LONG, text_l=WEIGHTED
    ),
    "sdxl_refiner": node("CLIPTextEncodeSDXLRefiner", **SIZES, ascore=6.0, text=WEIGHTED),
    "flux": node("CLIPTextEncodeFlux", clip_l=LONG, t5xxl=WEIGHTED, guidance=3.5),
    "hidream": node("CLIPTextEncodeHiDream", clip_l=WEIGHTED, clip_g=LONG, t5xxl=LONG * 2, llama="a red fox"),
}
PROMPTS = (
    "a red fox",
    "",
    "\nfox  狐 {0}",
    "a </s> b <|endoftext|> c <|eot_id|> d",
    "<|im_start|>user\nhi",
    "<pad> embedding:all a",
)
ORDINARY = (PROMPTS[0], PROMPTS[2])  # with no control token, so equal ids are encoded like those of any other prompt


def token_ids(clip, prompt):
    chunks = clip.tokenize(prompt)
    return {key: [[t[0] for t in chunk if isinstance(t[0], int)] for chunk in chunks[key]] for key in chunks}


def test_every_target_has_a_case():
    assert {target for target, _ in CASES} | {"sd3", "raw"} == set(TARGETS)


@pytest.mark.parametrize(("target", "files"), CASES, ids=label)
def test_target(new_comfy, shallow, target, files):
    clips = both(shallow, target, files)
    compare(clips, OWN_NODES.get(target, text("a (red:1.3) fox")))  # with the target's own padding
    brief = [briefly_padded(clip, target) for clip in clips]
    weighted = () if target == "hidream" else (WEIGHTED, LONG)
    plain = PROMPTS[:-1] if target in ("hunyuan_video", "anima") else PROMPTS  # stock itself fails on an embedding
    for prompt in (*plain, *weighted):
        try:
            assert token_ids(clips[0], prompt) == token_ids(clips[1], prompt)  # a sparse table's holes are all alike
            if prompt not in ORDINARY:
                compare(brief, text(prompt))
        except AssertionError as failure:
            raise AssertionError(f"{prompt!r}: {failure}") from failure
    compare(brief, node("CLIPSetLastLayer", stop_at_clip_layer=-2), text("a fox"))
    compare(brief, node("T5TokenizerOptions", min_padding=2, min_length=0), text("a fox"))


def test_klein_on_the_larger_model(new_comfy, shallow):
    clips = both(shallow, "flux2_klein", ["qwen3_8b"])
    for prompt in PROMPTS:
        assert token_ids(clips[0], prompt) == token_ids(clips[1], prompt)
    compare([briefly_padded(clip, "flux2_klein") for clip in clips], text(PROMPTS[-1]))


@pytest.mark.parametrize("files", [["l"], ["g", "t5"], ["llama"]], ids="+".join)
def test_hidream_with_encoders_left_out(new_comfy, shallow, files):
    compare(both(shallow, "hidream", files), text("a fox"))


def test_hidreams_llama_weights_act_on_tokens(new_comfy, shallow):
    """Stock lets token j's weight scale layer j. The expected value is built from its unweighted outputs."""
    ours, stock = both(shallow, "hidream", ["llama"])
    tokens = stock.tokenize("a(red:1.5) fox")
    chunk, results = tokens["llama"][0], []
    for ids in ([token for token, _ in chunk], [128000] + [128009] * 127):
        with torch.inference_mode():
            out = stock.encode_from_tokens({**tokens, "llama": [[(token, 1.0) for token in ids]]}, return_dict=True)
        results.append(out["conditioning_llama3"])
    expected = results[1] + torch.tensor([weight for _, weight in chunk])[:, None] * (results[0] - results[1])
    assert error(expected, results[0]) > 0.01
    assert_close(encode(ours, "a(red:1.5) fox")[0][1]["conditioning_llama3"], expected)


def test_a_lora_on_a_decoder(new_comfy, shallow):
    patch = lora(shallow.lora("qwen", stems={"lora_te_layers_1_self_attn_v_proj": (256, 2560)}))
    clips = both(shallow, "z_image", ["qwen3"])
    plain = compare(clips, encode)
    assert error(compare(clips, patch, encode)[0][0], plain[0][0]) > 0.01


def test_a_nodes_own_template_and_images(new_comfy, shallow):
    template = "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n"
    clips = both(shallow, "qwen_image", ["qwen2"])
    with torch.inference_mode():
        compare(
            clips, lambda c: c.encode_from_tokens_scheduled(c.tokenize("a fox", images=[], llama_template=template))
        )
    assert "takes no weights" in run("TriptychEncode", clip=clips[0], text="(red:1.2)")[1]
    with pytest.raises(TriptychError, match="text only"):
        our_clip("qwen_image", shallow.name("qwen2")).tokenize("a", image_embeds=torch.zeros(1, 4, 8))
