"""The CLIP of Triptych Prompt Weights: which tokens get a weight, around each kind of CLIP and the nodes after it."""

import copy
from unittest import mock

import pytest
import torch
from dense_reference import encode, model_of, pair_of, sample, stock_clip, weighted

import hosted_kinds
from comfy_host import our_clip, run
from support import hosted
from support.checks import assert_close, error
from support.parity import both
from support.shallow import randn
from triptych import TriptychError


def weighted_text(clip, text, **options):
    """Return the text of the tokens that have each weight."""
    key, chunks = list(clip.tokenize(text, **options).items())[-1]
    own, ids = getattr(clip.tokenizer, key, None) or getattr(clip.tokenizer, f"clip_{key}"), {}
    for token, weight in chunks[0]:
        if weight != 1:
            ids.setdefault(round(weight, 4), []).append(token)
    return {weight: own.tokenizer.decode(tokens).strip() for weight, tokens in ids.items()}


def carried(conditioning):
    """Return the weights that are not 1, by row."""
    ((_, entries),) = conditioning
    weights = entries["model_conds"]["triptych_prompt_weights"].weights.tolist() if "model_conds" in entries else []
    return {row: round(weight, 4) for row, weight in enumerate(weights) if weight != 1}


SENTENCES = [
    ("(red:1.5) fox", "red fox", {1.5: "red"}),
    ("a fox, (blurry:-1)", "a fox, blurry", {-1: "blurry"}),
    ("a ((red)) (fox (asleep:0):2)", "a red fox asleep", {1.21: "red", 2: "fox", 0: "asleep"}),
    ("a( red :1.5)fox", "a red fox", {1.5: "red"}),
    (r"(a \(small\) fox:2) :\)", r"a \(small\) fox :\)", {2: "a (small) fox"}),
    ("one,\n\n(two\n 34 five:0.5)  six", "one,\n\ntwo\n 34 five  six", {0.5: "two\n 34 five"}),
    ("一只(狐狸🦊:1.5)在(雪:-1)", "一只狐狸🦊在雪", {1.5: "狐狸🦊", -1: "雪"}),
    ("cafe\u0301 (cre\u0300me:2) {x}", "cafe\u0301 cre\u0300me {x}", {2: "crème"}),
    ("a (re:2)d fox", "a red fox", {2: "red"}),  # a token that is partly inside
    ("a (red:1.0) fox ( :2)", "a red fox  ", {}),
    ("<|im_start|>user\na (red:2) fox<|im_end|>", "<|im_start|>user\na red fox<|im_end|>", {2: "red"}),
]


@pytest.mark.parametrize("name", ["z_image", "qwen_image", "h3"])
def test_the_tokens_are_the_plain_sentences(new_comfy, name):
    model, stock = pair_of(name)
    _, clip = weighted(model, stock)
    for text, plain, expected in SENTENCES:
        assert weighted_text(clip, text) == expected, text
        ((ours,),), ((stocks,),) = clip.tokenize(text).values(), stock.tokenize(plain).values()
        assert [token for token, _ in ours] == [token for token, _ in stocks], text


def test_a_word_that_the_template_has_too(new_comfy):
    _, clip = weighted(*pair_of("qwen_image"))
    assert carried(encode(clip, "(color:2)")) == {0: 2}
    assert carried(encode(clip, "user user (user:2) user")) == {2: 2}
    assert carried(encode(weighted(*pair_of("z_image"))[1], "(user:2)")) == {3: 2}  # behind "<|im_start|>user\n"


def test_t5s_tokens(new_comfy):
    _, clip = weighted(*pair_of("flux"))
    assert weighted_text(clip, "狐 ﬁne  (ｒed fox:-1), (big:1.2)") == {-1: "red fox", 1.2: "big"}
    with pytest.raises(TriptychError, match='"模糊" cannot be weighted'):
        clip.tokenize("a fox (模糊:-1)")
    add = {"clip": clip, "guidance": 3.5, "clip_l": "(snow:-2)"}
    assert carried(run("CLIPTextEncodeFlux", t5xxl="the (red:-1) dog", **add)[0]) == {1: -1}


@pytest.mark.parametrize("kind", ["ltx2_gemma4", "ltx2_connectors"])
def test_ltx2s_other_encoders(new_comfy, kind):
    _, clip = weighted(model_of("ltx2"), stock := stock_clip(kind))
    ((chunk,),) = stock.tokenize("a").values()
    assert min(carried(encode(clip, "a(7:2)"))) == sum(token != 0 for token, _ in chunk)  # the rows have no padding


def test_weights_that_cannot_act_are_refused(new_comfy):
    _, clip = weighted(*pair_of("qwen_image"))
    picture = "<|vision_start|><|image_pad|><|vision_end|>"
    for text, media, message in (
        ("a house (built: 1950)", "text", "weight of 1950, and the limit is 100"),
        ("<|im_start|>system\n(be brief:2)<|im_end|><|im_start|>user\na fox<|im_end|>", "text", "system prompt"),
        (f"<|im_start|>user\na (red:2) fox{picture}", "image", "before a picture"),
    ):
        with pytest.raises(TriptychError, match=message):
            encode(clip, text, media)
    with pytest.raises(TriptychError, match="cannot pass prompt weights on"):
        clip.encode("a (red:2) fox")


def test_embeddings(new_comfy):
    import comfy.sd1_clip

    _, clip = weighted(*pair_of("z_image"))
    with mock.patch.object(comfy.sd1_clip, "load_embed", return_value=randn(2, 2560)):
        # Before "red" come three tokens of the template, "a", a space and two vectors.
        assert carried(encode(clip, "a embedding:x (red:2) (embedding:x:0.5)")) == {7: 2, 8: 0.5, 9: 0.5}
    with (
        mock.patch.object(comfy.sd1_clip, "load_embed", return_value=randn(2, 768)),
        pytest.raises(TriptychError, match="embedding for another model"),
    ):
        encode(clip, "a embedding:x (red:2)")


def test_a_language_model_gets_its_instruction_as_typed(new_comfy):
    model, stock = pair_of("z_image")
    text, kind = "Explain (briefly) the house (built: 1950)", hosted_kinds.KINDS["z_image"]
    with mock.patch.object(stock.cond_stage_model, "generate") as generate:
        for clip in (stock, weighted(model, stock)[1]):
            hosted_kinds.use(kind, clip, "generate", text)
    assert generate.call_args_list[0] == generate.call_args_list[1]


def test_the_hosted_clip_runs_no_encoder_for_a_new_weight(new_comfy):
    with hosted.pair("z_image") as (ours, stock), hosted.logged() as notices:
        model, clip = weighted(model_of("z_image"), ours)
        encode(ours, "a red fox")
        assert ours.stats.passes == 1
        for weight in (1.5, -1):
            (conditioning,) = run("CLIPTextEncode", clip=clip, text=f"a (red:{weight}) fox")
            assert clip.stats.passes == 0 and carried(conditioning) == {4: weight}
        expected = sample("z_image", model, encode(weighted(model, stock)[1], "a (red:-1) fox"))
        assert_close(sample("z_image", model, conditioning), expected)
        assert notices == []
        run("CLIPTextEncode", clip=ours, text="a (red:1.5) fox")
        assert len(notices) == 1 and "takes no weights" in notices[0]  # the CLIP before the node is as it was


def after_other_nodes(clip, lora):
    import comfy.sd

    _, clip = comfy.sd.load_lora_for_models(None, clip.clone(), lora, 0, 1.0)
    assert clip.patcher.patches
    return run("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=-3)[0]


@pytest.mark.parametrize("kind", ["stock", "hosted", "combined"])
def test_it_survives_a_clone_a_lora_and_clip_skip(new_comfy, shallow, kind):
    with hosted.pair("z_image") as clips:
        base = our_clip("z_image", shallow.name("qwen3")) if kind == "combined" else clips[kind == "stock"]
        key = "qwen3_4b.transformer.model.layers.0.mlp.up_proj"
        rows, columns = base.cond_stage_model.get_parameter(f"{key}.weight").shape
        lora = {f"text_encoders.{key}.lora_up.weight": randn(rows, 2)}
        lora[f"text_encoders.{key}.lora_down.weight"] = 0.1 * randn(2, columns)
        _, clip = weighted(model_of("z_image"), base)
        assert isinstance(clip, type(base))
        conditioning = encode(after_other_nodes(clip, lora), "a (red:2) fox")
        assert carried(conditioning) == {4: 2}
        expected = encode(after_other_nodes(base, lora), "a red fox")[0][0]
        assert torch.equal(conditioning[0][0], expected) and error(encode(base, "a red fox")[0][0], expected) > 0.01


def test_it_survives_packs_that_copy_it_or_replace_its_patcher(new_comfy):
    with hosted.pair("z_image") as (ours, stock):
        _, clip = weighted(model_of("z_image"), ours)
        with torch.inference_mode():
            copied = copy.deepcopy(clip)
        clip.patcher, clip.cond_stage_model = stock.patcher, stock.cond_stage_model
        assert carried(encode(copied, "a (red:2) fox")) == carried(encode(clip, "a (red:2) fox")) == {4: 2}


def test_a_scheduled_lora_has_the_weights_in_each_of_its_parts(new_comfy):
    import comfy.hooks

    _, clip = weighted(*pair_of("z_image"))
    (keyframe,) = run("CreateHookKeyframe", strength_mult=1.0, start_percent=0.0)
    (keyframes,) = run("CreateHookKeyframe", strength_mult=0.5, start_percent=0.5, prev_hook_kf=keyframe)
    (hooks,) = run("SetHookKeyframes", hooks=comfy.hooks.create_hook_lora({}, 1.0, 1.0), hook_kf=keyframes)
    (scheduled,) = run("SetClipHooks", clip=clip, hooks=hooks, apply_to_conds=False, schedule_clip=True)
    assert [carried([part]) for part in encode(scheduled, "a (red:2) fox")] == [{4: 2}, {4: 2}]


@pytest.mark.parametrize(
    ("name", "target", "files"),
    [("qwen_image", "qwen_image", ["qwen2"]), ("flux", "flux", ["l", "t5"]), ("anima", "anima", ["qwen3_06b"])],
)
def test_triptych_combines_clip_carries_what_stocks_does(new_comfy, shallow, name, target, files):
    clips = [weighted(model_of(name), clip)[1] for clip in both(shallow, target, files)]
    ours, stock = (encode(clip, "the (old:1.2) dog, (very blurry:-1)") for clip in clips)
    assert carried(ours) == carried(stock) != {}
    assert_close(ours[0][0], stock[0][0])


def test_triptych_encode(new_comfy, shallow):
    for base in both(shallow, "z_image", ["qwen3"]):
        _, clip = weighted(model_of("z_image"), base)
        for inputs, expected in (
            ({"text": "a (red:2) fox"}, {4: 2}),
            ({"text": "a ((red:2)) [fox]", "syntax": "a1111"}, {4: 2.2, 5: 0.9091}),
            ({"text": "a (red:2) fox", "syntax": "plain"}, {}),
            ({"text": "", "llm_text": "the old (fox:-1)"}, {5: -1}),
        ):
            conditioning, report = run("TriptychEncode", clip=clip, **inputs)
            assert carried(conditioning) == expected and "Notice" not in report, report
        (view,) = run("TriptychInspect", clip=clip, text="a (red:2) fox")
        assert "red:2 |" in view and "Notice" not in view, view


def test_notices_are_those_of_a_model_that_takes_weights(new_comfy, shallow):
    with hosted.pair("z_image") as clips:
        for base in (*clips, our_clip("z_image", shallow.name("qwen3"))):
            _, clip = weighted(model_of("z_image"), base)
            with hosted.logged() as notices:
                run("CLIPTextEncode", clip=clip, text="a (red:1.2) fox, (snow:1,5)")
            assert len(notices) == 1 and "(snow:1.5)" in notices[0], notices
    with hosted.logged(), torch.inference_mode():
        import triptych

        shown = triptych.NODE_CLASS_MAPPINGS["TriptychPromptWeights"]().apply(*pair_of("wan"), "bias")
    assert "bias changes nothing" in shown["ui"]["text"][0]
