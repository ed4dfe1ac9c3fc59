"""What works with the switch off works with it on, and what cannot work gets a quick, clear error."""

import copy
import gc
import re
import shutil
import sys
import weakref
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from test_checkpoints import both as checkpoint_outputs
from test_checkpoints import checkpoint
from test_hosted import clip_lora
from test_packs import PACKS, add_pack, needs
from test_pairing import files, ours, pack_node, said, sampled, with_nodes

import comfy_queue
import hosted_kinds
import kind_parity
from comfy_host import run
from comfy_queue import kept, node
from support import hosted
from support.checks import error
from support.parity import assert_same, compare, encode, lora
from support.parity import node as through
from triptych import TriptychError


def first_mlp(clip):
    return clip.cond_stage_model.clip_l.transformer.text_model.encoder.layers[0].mlp


def is_said(clip, phrase):
    return any(phrase in notice for notice in clip.stats.notices)


def test_no_cache_under_a_hook_on_all_modules_even_if_it_returns_nothing(new_comfy):
    factor = [1.0]

    def scale(module, inputs, out):
        if type(module).__name__ == "CLIPMLP":
            out.mul_(factor[0])

    with hosted.pair("sd15") as clips, torch.nn.modules.module.register_module_forward_hook(scale):
        first = compare(clips, encode)
        factor[0] = 2.0
        assert error(compare(clips, encode)[0][0], first[0][0]) > 0.01 and is_said(clips[0], "is not cached")


@pytest.mark.parametrize("through_numpy", [False, True])
def test_rows_of_a_lora_that_are_swapped_in_place(new_comfy, shallow, through_numpy):
    def swapped(clip):
        with torch.inference_mode():
            for ((_, patch, *_),) in clip.patcher.patches.values():
                up = patch.weights[0].numpy() if through_numpy else patch.weights[0]
                up[[0, 1]] = up[[1, 0]]
        return clip

    with hosted.pair("sd15") as (clip, stock):
        first = encode(patched := lora(clip_lora(shallow))(clip))
        expected = encode(swapped(lora(clip_lora(shallow))(stock)))
        assert_same(encode(swapped(patched)), expected)
        assert error(first[0][0], expected[0][0]) > 1e-3


@pytest.mark.parametrize("weights", ["auto", "streamed", "stock"])
@pytest.mark.parametrize("how", ["a write", "a kept view", "a new parameter", "a new class"])
def test_a_changed_model_is_not_cached_and_takes_a_lora(new_comfy, shallow, cache_folder, weights, how):
    views = []

    def changed(clip):
        layer = clip.cond_stage_model.clip_l.transformer.text_model.encoder.layers[0].self_attn.v_proj
        with torch.inference_mode():
            if how == "a write":
                layer.weight.mul_(2)
            elif how == "a kept view":
                views.append(layer.weight[3])
            elif how == "a new parameter":
                layer.weight = torch.nn.Parameter(torch.eye(768).half(), requires_grad=False)
            else:
                kind = type(first_mlp(clip))
                first_mlp(clip).__class__ = type("Halved", (kind,), {"forward": lambda s, x: kind.forward(s, x) / 2})
        return clip

    with hosted.pair("sd15", weights) as clips:
        clips = [lora(clip_lora(shallow))(changed(clip)) for clip in clips]
        compare(clips, encode)
    assert is_said(clips[0], "is not cached: another node has changed") and not list(cache_folder.glob("*.entry"))
    assert weights == "streamed" or clips[0].stats.weights == "stock"


@pytest.mark.parametrize("weights", ["auto", "stock"])
@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_pack_that_puts_a_copy_of_an_encoder_in_a_model_of_its_own(new_comfy, weights, copied):
    class Own(torch.nn.Module):
        def __init__(self, copy, original):
            super().__init__()
            self.copy, self.original = copy, original

        def set_clip_options(self, options):
            for encoder in self.children():
                encoder.set_clip_options(options)

        def reset_clip_options(self):
            for encoder in self.children():
                encoder.reset_clip_options()

        def encode_token_weights(self, tokens):
            return self.copy.encode_token_weights(tokens["t5xxl"])[0], self.original.encode_token_weights(tokens["l"])[
                0
            ]

    def rebuilt(clip):
        clip = clip.clone()
        with torch.inference_mode():
            own = copied(clip.cond_stage_model.t5xxl)
        own.enable_attention_masks = True
        assert copied is copy.copy or {type(one) for one in own.parameters()} == {torch.nn.Parameter}
        clip.cond_stage_model = Own(own, clip.cond_stage_model.clip_l)
        return clip

    with hosted.pair("sd3_l_t5", weights) as clips:
        own = [through("CLIPSetLastLayer", stop_at_clip_layer=-2)(rebuilt(clip)) for clip in clips]
        compare(own, encode)
        assert is_said(own[0], "a model of its own")
        compare(clips, encode)
        assert clips[0].stats.notices == []


@pytest.mark.parametrize("whole", [True, False])
def test_a_pack_that_copies_the_whole_clip_or_gives_it_a_patcher_of_its_own(new_comfy, shallow, whole):
    from comfy.model_patcher import ModelPatcher

    def copied(clip):
        with torch.inference_mode():
            if whole:
                clip = copy.deepcopy(clip)
            else:
                clip, model = clip.clone(), copy.deepcopy(clip.cond_stage_model)
                clip.cond_stage_model, clip.patcher = model, ModelPatcher(model, *[torch.device("cpu")] * 2)
            first_mlp(clip).fc2.weight.mul_(2)
        return clip

    with hosted.pair("sd15", "auto") as clips:
        compare(clips, copied, lora(clip_lora(shallow)), encode)
        compare(clips, encode)
        assert clips[0].stats.notices == []


@needs("ComfyUI_ExtraModels")
def test_pixarts_t5_from_an_sd3_clip(new_comfy):
    source = (PACKS / "ComfyUI_ExtraModels/PixArt/nodes.py").read_text("utf-8")  # the whole pack needs many packages
    exec(source[source.index("class PixArtT5FromSD3CLIP") : source.index("NODE_CLASS_MAPPINGS")], scope := {})
    with hosted.pair("sd3_l_t5", "auto") as clips, torch.inference_mode():
        compare(clips, lambda clip: scope["PixArtT5FromSD3CLIP"]().split(clip, 20)[0], encode)


@needs("ComfyUI-Long-CLIP")
def test_long_clip_for_flux(new_comfy):
    add_pack("ComfyUI-Long-CLIP")
    (pack,) = (module for name, module in sys.modules.items() if name.endswith("Long-CLIP.long_clip"))
    with hosted.pair("flux", "auto") as clips, hosted.thin("sd15") as (kind, names):
        stand_in = hosted.stock(kind, names)  # for the pack's own model, which needs a whole file
        with (
            mock.patch.object(pack, "SDLongClipModel", return_value=stand_in.cond_stage_model.clip_l),
            mock.patch.object(pack, "SDLongTokenizer", return_value=stand_in.tokenizer.clip_l),
        ):
            compare(clips, through("LongCLIPTextEncodeFlux", clip_name=names[0]), encode)


@pytest.mark.parametrize(
    "left",
    [
        "cond_stage_model.transformer.text_model.embeddings.position_ids",
        "cond_stage_model.logit_scale",
        "text_encoders.new.w",
    ],
)
def test_a_checkpoint_with_only_scraps_of_an_encoder_runs_until_its_clip_is_used(new_comfy, shallow, left):
    with checkpoint(shallow, "sd15") as name:
        path = shallow.folder("checkpoints") / name
        state = {key: one.clone() for key, one in load_file(path).items() if "diffusion_model" in key}
        save_file(
            state | {left: torch.ones(1, 77) if "ids" in left else torch.ones(())}, bare := path.with_stem("scraps")
        )
        (model, clip, _), (_, stocks, _) = checkpoint_outputs(bare.name)
        assert model is not None and (clip is None) == (stocks is None)
        if clip is not None:
            with pytest.raises(TriptychError):
                encode(clip.clone())
        bare.unlink()


def test_a_newer_loader_with_a_type_for_three_files(new_comfy):
    import comfy.sd
    import folder_paths
    import nodes

    class Three:
        FUNCTION, RETURN_TYPES = "load", ("CLIP",)
        INPUT_TYPES = classmethod(lambda cls: {"required": {"type": (["flux3"],)}})

        def load(self, type):
            return (comfy.sd.load_clip([folder_paths.get_full_path("text_encoders", name) for name in names]),)

    with hosted.thin("sd3") as (kind, names), mock.patch.dict(nodes.NODE_CLASS_MAPPINGS, ThreeLoader=Three):
        with hosted.switch_on():
            clip = run("ThreeLoader", type="flux3")[0]
        compare((clip, hosted.stock(kind, names)), encode)
        assert clip.stats.weights == "streamed"


def test_arguments_by_name_and_one_that_is_filled(new_comfy):
    options = {"max_length": 3, "do_sample": False, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
    options |= {"repetition_penalty": 1.0, "seed": 0}
    with hosted.pair("lumina2") as clips, torch.inference_mode():
        results = []
        for clip in clips:
            clip.load_model()
            clip.cond_stage_model.set_clip_options({"execution_device": torch.device("cpu")})
            results.append(clip.cond_stage_model.generate(**options, tokens=clip.tokenize("a fox")))
        assert results[0] == results[1]
        root = sys.modules["comfy.sd1_clip"].SD1ClipModel
        scope = {"__name__": "comfy.sd1_clip"}  # as a newer ComfyUI's own code
        exec("def generate(self, tokens, state):\n    state['steps'] = 3\n    return [1]", scope)
        with mock.patch.object(root, "generate", scope["generate"]), hosted.thin("lumina2") as (kind, names):
            clip = hosted_kinds.ours(kind, names)
            for state in ({}, {}):
                assert clip.cond_stage_model.generate(clip.tokenize("a fox"), state=state) == [1]
                assert state == {"steps": 3}


def test_a_misfit_that_may_never_be_sampled_gets_only_a_notice(new_comfy, shallow):
    import nodes

    from triptych.host import graph as graphs
    from triptych.host.pairing import checking

    with_nodes()
    gate = {"Gate": pack_node(("LATENT",), latent="LATENT")}
    with files(shallow, "anima") as (small,), mock.patch.dict(nodes.NODE_CLASS_MAPPINGS, gate):
        graph = sampled(shallow, ours("stable_diffusion", small))
        links = graph["7:sampler"]["inputs"]
        for changes in (
            {"7:sampler": node("KSampler", **links, denoise=0.0)},
            {"7:sampler": node("KSamplerAdvanced", **links, steps=20, start_at_step=20)},
            {
                "7:sampler": node("SamplerCustom", **links, sigmas=["sigmas", 0]),
                "sigmas": node("BasicScheduler", denoise=0),
            },
            {"7:sampler": node("KSampler", **links, latent_image=["gate", 0]), "gate": node("Gate")},
        ):
            assert re.match("Triptych: .* z_image_turbo", said(graph | changes))
        assert said(graph | {"7:sampler": node("KSampler", **links, denoise=0.5, steps=20)}).startswith("Error: ")
        with mock.patch.object(
            checking, "jobs", lambda: [graphs.Job(graphs.compat.current_run().prompt_id, graph, ["x"])]
        ):
            assert re.match("Triptych: .* z_image_turbo", said(graph))  # only another output is run


def test_ace_steps_small_file_in_both_slots(new_comfy):
    with hosted.thin("ace15") as (kind, names):
        with hosted.switch_on():
            clip = hosted_kinds.stock(kind, names[:1] * 2)
        options = {**kind.options, "generate_audio_codes": False}
        clips = clip, hosted_kinds.stock(kind, names[:1] * 2)
        with torch.inference_mode():
            results = [one.encode_from_tokens_scheduled(one.tokenize("a song", **options)) for one in clips]
    assert kind_parity.error(*results) <= kind_parity.LIMIT


def test_checkpoints_are_checked_as_other_loaders_are(new_comfy, shallow):
    with_nodes()
    with checkpoint(shallow, "sd15") as name, files(shallow, "anima") as (small,), hosted.switch_on():
        whole = node("CheckpointLoaderSimple", ckpt_name=name)
        as_model = sampled(shallow, node("CLIPLoader", clip_name=small, type="stable_diffusion"), unet=whole)
        assert re.match(f"Error: .* {name} is .*needs CLIP-L", said(as_model))
        as_clip = sampled(shallow, whole)
        as_clip["lora"]["inputs"]["clip"] = ["clip", 1]
        assert "is Z-Image, which needs Qwen3-4B" in said(as_clip) and "Take the CLIP from the Load CLIP" in said(
            as_clip
        )
        fitting = as_clip | {"lora": node("LoraLoader", model=["clip", 0], clip=["clip", 1], lora_name="a.safetensors")}
        assert said(fitting) == ""


@pytest.mark.parametrize("weights", ["auto", "stock"])
def test_a_folder_that_is_away_for_a_moment(new_comfy, shallow, weights):
    with hosted.thin("wan") as (kind, (name,)), comfy_queue.queue() as queue:
        (folder := shallow.folder("text_encoders") / f"drive {weights}").mkdir()
        shutil.copy(shallow.folder("text_encoders") / name, folder)
        loader = node("TriptychLoadCLIP", clip_name=f"{folder.name}/{name}", type="wan", weights=weights)

        def job(prompt):
            encoder = node("CLIPTextEncode", clip=["clip", 0], text=prompt)
            return queue.run(kept({"clip": loader, "yes": encoder}, "yes", "clip"))[0]

        stock = hosted.stock(kind, [name])
        encode(hosted.load("wan", loader["inputs"]["clip_name"], weights=weights), "known")
        encode(hosted.load("wan", loader["inputs"]["clip_name"], weights=weights), "first")
        (clip,) = job("first").values["clip"]
        away = folder.rename(shallow.base / "away")
        assert_same(job("known").values["yes"][0], encode(stock, "known"))
        assert "is not there" in job("new").error
        away.rename(folder)
        assert_same(encode(clip, "new"), encode(stock, "new"))
        assert (clip.stats.weights, clip.stats.notices) == ("stock" if weights == "stock" else "streamed", [])
        assert clip.patcher.hosted.stock.obstacle is None
        (folder / name).unlink()
        assert "is not in models" in job("known").error  # a deleted file gives no old result


def test_a_checkpoint_whose_folder_is_away_serves_a_known_prompt(new_comfy, shallow):
    with checkpoint(shallow, "sd15") as name, hosted.switch_on(), comfy_queue.queue() as queue:
        (folder := shallow.folder("checkpoints") / "drive").mkdir()
        shutil.copy(shallow.folder("checkpoints") / name, folder)
        loader = node("CheckpointLoaderSimple", ckpt_name=f"drive/{name}")

        def job(prompt):
            encoder = node("CLIPTextEncode", clip=["clip", 1], text=prompt)
            return queue.run(kept({"clip": loader, "yes": encoder}, "yes"))[0].values["yes"][0]

        known = job("known")
        job("other")
        away = folder.rename(shallow.base / "checkpoints away")
        assert_same(job("known"), known)
        shutil.rmtree(away)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("qwen3vl_8b", (1, 64, 64, 4), "alpha channel"),
        ("qwen_image", (1, 64, 64, 4), "alpha channel"),
        ("qwen3vl_8b", (1, 64, 64, 2), "picture in colour"),
        ("qwen3vl_8b", (0, 64, 64, 3), "as a picture"),
    ],
)
def test_a_bad_picture_fails_at_once(new_comfy, name, shape, message):
    from triptych.engine import runner

    with hosted.thin(name) as (kind, names), hosted.lenient(), torch.inference_mode():
        clip = hosted_kinds.ours(kind, names, "auto")
        with (
            mock.patch.object(runner, "place", wraps=runner.place) as place,
            pytest.raises(TriptychError, match=message),
        ):
            clip.encode_from_tokens_scheduled(clip.tokenize("a fox", images=[torch.rand(shape)]))
        assert place.call_count <= 1 and clip.get_models() == []


def test_a_token_that_the_model_lacks_fails_at_once(new_comfy):
    with hosted.pair("wan") as (clip, _), hosted.lenient(), pytest.raises(TriptychError, match="has only 600 rows"):
        clip.encode_from_tokens({"umt5xxl": [[(10**6, 1.0), (1, 1.0)]]})
    assert clip.get_models() == []


def test_a_model_that_stock_cannot_generate_with(new_comfy):
    with hosted.thin("qwen_image") as (kind, names), pytest.raises(TriptychError, match="cannot write text"):
        hosted_kinds.use(kind, hosted_kinds.ours(kind, names), "generate")


@pytest.mark.parametrize(
    ("name", "prompt", "notice"),
    [
        ("minimax", "she says <d>hello</d>", '"<d>", "</d>" is no control token'),
        ("sd3", "a red fox, " * 80, "damaged image edges"),
    ],
)
def test_notices_that_our_own_loaders_give(new_comfy, name, prompt, notice):
    with hosted.thin(name) as (kind, names):
        encode(clip := hosted_kinds.ours(kind, names), prompt)
        assert is_said(clip, notice), clip.stats.notices
        encode(clip, "a fox")
        assert clip.stats.notices == []


def test_the_history_has_only_stocks_outputs(new_comfy):
    with hosted.thin("sd3") as (kind, names), hosted.switch_on(), comfy_queue.queue() as queue:
        hosted_kinds.add_loader(kind)
        loaders = {
            "three": hosted_kinds.stock_node(kind, names),
            "one": node("CLIPLoader", clip_name=names[0], type="sd3"),
        }
        (done,) = queue.run(kept(loaders, *loaders))
        assert queue.executor.history_result["outputs"] == {} and done.messages.keys() == loaders.keys()


def test_stocks_weights_go_with_the_last_clone_and_not_at_some_later_collection(new_comfy):
    with hosted.thin("wan") as (kind, names):
        encode(clone := hosted_kinds.ours(kind, names, "stock").clone())
        model = weakref.ref(clone.get_models()[0].model)
        gc.disable()
        try:
            del clone
            assert model() is None
        finally:
            gc.enable()
