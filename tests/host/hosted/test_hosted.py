"""Triptych Load CLIP through stock's nodes and other packs, against stock's own loader."""

from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from test_packs import add_pack, needs

import hosted_kinds
import kind_parity
import triptych
from comfy_host import add_nodes, run
from support import hosted
from support.checks import error
from support.parity import WEIGHTED, assert_same, compare, encode, lora, node, text
from triptych import TriptychError

BOTH_WAYS = pytest.mark.parametrize("weights", ["streamed", "stock"])


def clip_lora(shallow, name="hosted", seed=0):
    stems = [
        "lora_te_text_model_encoder_layers_0_self_attn_v_proj",
        "lora_te_text_model_encoder_layers_1_self_attn_v_proj",
    ]
    return shallow.lora(name, seed, dict.fromkeys(stems, (768, 768)))


def state_of(shallow, name):
    return {key: tensor.clone() for key, tensor in load_file(shallow.folder("text_encoders") / name).items()}


def saved(shallow, name, state, folder="text_encoders"):
    save_file(state, shallow.folder(folder) / f"{name}.safetensors")
    return f"{name}.safetensors" if folder == "text_encoders" else f"{folder}:{name}.safetensors"


@BOTH_WAYS
def test_loras_hooks_and_merges(comfy, shallow, weights):
    hooks = run("CreateHookLora", lora_name=clip_lora(shallow, "hosted hook", 7), strength_model=0, strength_clip=1)[0]
    frames = run("CreateHookKeyframe", strength_mult=1.0, start_percent=0.0)[0]
    frames = run("CreateHookKeyframe", strength_mult=0.4, start_percent=0.5, prev_hook_kf=frames)[0]
    hooks = run("SetHookKeyframes", hooks=hooks, hook_kf=frames)[0]
    with hosted.pair("sd15", weights) as clips:
        plain = compare(clips, encode)
        assert clips[0].stats.weights == weights
        patched = [lora(clip_lora(shallow))(clip) for clip in clips]
        assert error(compare(patched, encode)[0][0], plain[0][0]) > 0.01
        compare(patched, node("CLIPSetLastLayer", stop_at_clip_layer=-2), encode)
        compare(clips, node("CLIPAttentionMultiply", q=1.1, k=0.9, v=1.2, out=0.8), encode)
        merges = [(clips[0], patched[0]), (clips[0], patched[1]), (clips[1], patched[0]), (clips[1], patched[1])]
        *ours, expected = (encode(run("CLIPMergeSimple", clip1=a, clip2=b, ratio=0.3)[0]) for a, b in merges)
        for result in ours:
            assert_same(result, expected)
        schedule = node("SetClipHooks", hooks=hooks, schedule_clip=True, apply_to_conds=True)
        early, late = compare(patched, schedule, encode)
        assert error(early[0], late[0]) > 0.01
        after = encode(clips[0], "another prompt")
    with hosted.pair("sd15") as (_, fresh):
        assert_same(after, encode(fresh, "another prompt"))


@BOTH_WAYS
def test_a_bypass_lora(new_comfy, shallow, weights):
    add_nodes("nodes_lora_debug")
    inputs = {"model": None, "lora_name": clip_lora(shallow), "strength_model": 0, "strength_clip": 0.8}
    with hosted.pair("sd15", weights) as clips:
        plain = compare(clips, encode)
        bypassed = [run("LoraLoaderBypass", clip=clip, **inputs)[1] for clip in clips]
        assert error(compare(bypassed, encode)[0][0], plain[0][0]) > 0.01
        notices = " ".join(bypassed[0].stats.notices)
        assert "is not cached" in notices and "bypass LoRA" in notices
        assert ("is streamed, not held" in notices) == (weights == "stock")
        assert_same(encode(clips[0]), plain)
        compare(clips, text("another prompt"))


def test_saving(comfy, shallow):
    import folder_paths

    output, states = Path(folder_paths.get_output_directory(), "hosted"), []
    with hosted.pair("wan") as clips:
        for clip in clips:
            patch = lora(shallow.lora("umt5", stems={"text_encoders.umt5xxl.transformer.shared": (600, 256)}))
            run("CLIPSave", clip=patch(clip), filename_prefix="hosted/clip")
            states.append({})
            for path in output.iterdir():
                states[-1] |= {
                    key: tensor.clone() for key, tensor in load_file(path).items() if "logit_scale" not in key
                }
                path.unlink()
    assert "spiece_model" in states[0]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_other_packs_changes_take_effect_and_are_never_cached(new_comfy, shallow):
    def first_layer(clip):
        return clip.cond_stage_model.clip_l.transformer.text_model.encoder.layers[0]

    def write_in_place(clip):
        with torch.inference_mode():
            first_layer(clip).mlp.fc2.weight.data.mul_(2)

    def replace_a_parameter(clip):
        first_layer(clip).self_attn.v_proj.weight = torch.nn.Parameter(torch.eye(768), requires_grad=False)

    changes = (
        lambda clip: setattr(clip.cond_stage_model.clip_l, "enable_attention_masks", True),
        lambda clip: setattr(clip.tokenizer.clip_l, "pad_token", 0),
        lambda clip: first_layer(clip).mlp.register_forward_hook(lambda module, inputs, out: -out),
        lambda clip: clip.patcher.add_object_patch("clip_l.transformer.text_model.final_layer_norm", torch.nn.Tanh()),
        write_in_place,
        replace_a_parameter,
    )
    with hosted.thin("sd15") as (kind, names):
        plain = encode(hosted.stock(kind, names), "a fox")
        for change in changes:
            clips = hosted_kinds.ours(kind, names), hosted_kinds.stock(kind, names)
            assert_same(encode(clips[0], "a fox"), plain)
            for clip in clips:
                change(clip)
            assert error(compare(clips, text("a fox"))[0][0], plain[0][0]) > 0.01
        import comfy.clip_model

        forward = comfy.clip_model.CLIPMLP.forward
        with mock.patch.object(comfy.clip_model.CLIPMLP, "forward", lambda self, x: -forward(self, x)):
            clips = hosted_kinds.ours(kind, names), hosted.stock(kind, names)
            assert error(compare(clips, text("a fox"))[0][0], plain[0][0]) > 0.01
        assert_same(encode(hosted_kinds.ours(kind, names), "a fox"), plain)


@needs("comfyui-prompt-control")
def test_prompt_control(new_comfy, shallow):
    add_pack("comfyui-prompt-control")
    with hosted.pair("sdxl") as clips:
        for prompt in (
            f"STYLE(A1111) {WEIGHTED}",
            f"STYLE(compel) {WEIGHTED}",
            "a fox BREAK a (dog:1.2) AND snow :0.5",
        ):
            compare(clips, node("PCTextEncode", text=prompt))
        compare(clips, encode)


@needs("ComfyUI_ADV_CLIP_emb")
def test_adv_clip_emb(new_comfy, shallow):
    add_pack("ComfyUI_ADV_CLIP_emb")
    with hosted.pair("sdxl") as clips:
        options = {"token_normalization": "mean", "weight_interpretation": "comfy++"}
        compare(clips, lora(clip_lora(shallow)), node("BNK_CLIPTextEncodeAdvanced", text=WEIGHTED, **options))


def test_a_known_prompt_reads_no_weights_and_evicts_nothing_after_a_restart(comfy, shallow):
    import comfy.model_management as management

    from triptych.host.hosted import code
    from triptych.weights.weight import Weight

    with hosted.thin("qwen_image") as (kind, names):
        first = hosted_kinds.use(kind, hosted_kinds.ours(kind, names), "image")
        hosted.restart()
        with mock.patch.object(Weight, "tiles") as read, mock.patch.object(management, "free_memory") as evict:
            clip = hosted_kinds.ours(kind, names, "streamed")
            assert_same(hosted_kinds.use(kind, clone := clip.clone(), "image"), first)
            tokens = clip.tokenize(hosted_kinds.PROMPTS[1], images=[hosted_kinds.image(0)])
        assert clone.stats.passes == 0 and not read.called and not evict.called
        tokens["qwen25_7b"][0][-1] = (100, 1.0)  # a node may edit its tokens
        with torch.inference_mode():
            assert error(clip.encode_from_tokens(tokens), first[0][0]) > 0.01
        assert error(hosted_kinds.use(kind, hosted_kinds.ours(kind, names), "image", seed=2)[0][0], first[0][0]) > 0.01
        with mock.patch.object(code, "HOST_CODE", "another"):
            hosted_kinds.use(kind, clip := hosted_kinds.ours(kind, names), "image")
        assert clip.stats.passes == 1


def test_the_hosts_code_is_known_by_its_files(comfy, tmp_path):
    from triptych.host.hosted import code

    (tmp_path / "text_encoders").mkdir()
    with mock.patch.object(code, "_COMFY", tmp_path):
        (tmp_path / "text_encoders/llama.py").write_text("eps = 1e-6")
        before = code.host_code()
        assert code.host_code() == before
        (tmp_path / "text_encoders/llama.py").write_text("eps = 1e-5 ")
        assert code.host_code() != before


def test_only_the_encoder_whose_input_changed_runs(new_comfy, shallow):
    with hosted.pair("flux") as (ours, stock):

        def passes(clip_l, t5xxl):
            compare((ours, stock), node("CLIPTextEncodeFlux", clip_l=clip_l, t5xxl=t5xxl, guidance=3.5))
            return ours.stats.passes

        assert [passes("a", "a (b:1.2)"), passes("a", "a (b:1.3)"), passes("b", "a (b:1.3)")] == [2, 0, 1]


@BOTH_WAYS
def test_checkpoints_and_other_containers_in_any_mix(new_comfy, shallow, weights):
    with hosted.thin("sd3_l_g") as (kind, names):
        slots = zip(("clip_l", "clip_g"), names, strict=True)
        state = {
            f"text_encoders.{slot}.transformer.{k}": t for slot, n in slots for k, t in state_of(shallow, n).items()
        }
        checkpoint = saved(shallow, "two clips", {**state, "first_stage_model.x": torch.ones(1)}, "checkpoints")
        stock = hosted.stock(kind, names)
        compare((hosted.load("sd3", checkpoint, weights=weights), stock), encode)
        source = triptych.load(shallow.folder("text_encoders") / names[0])
        source.save(shallow.folder("text_encoders") / "hosted/l.msgpack", shard_size=50 << 20, overwrite=True)
        compare((hosted.load("sd3", "hosted/l.msgpack.index.json", names[1], weights=weights), stock), encode)
        # A file of its own takes the place of the checkpoint's CLIP-L.
        other = saved(shallow, "hosted/halved", {key: t / 2 for key, t in state_of(shallow, names[0]).items()})
        clips = hosted.load("sd3", checkpoint, other, weights=weights), hosted.stock(kind, [other, names[1]])
        compare(clips, encode)
        with pytest.raises(TriptychError, match="only sd3 takes three"):
            hosted.load("flux", names[0], names[1], other)


def test_scales_that_stock_would_ignore_are_applied(comfy, shallow):
    with hosted.thin("sd15") as (kind, names):
        state, stem = state_of(shallow, names[0]), "text_model.encoder.layers.0.self_attn.v_proj"
        values = (state[f"{stem}.weight"] * 64).to(torch.float8_e4m3fn)
        scaled = {f"{stem}.weight": values, f"{stem}.scale_weight": torch.tensor(1 / 64)}
        name = saved(shallow, "scaled l", {**state, **scaled, "scaled_fp8": values[0, :0]})
        decoded = saved(shallow, "decoded l", {**state, f"{stem}.weight": values.half() / 64})
        ours = hosted.load("stable_diffusion", name, weights="stock")
        compare((ours, hosted.stock(kind, [decoded])), encode)
        assert "would ignore the scales" in ours.stats.notices[0]


@BOTH_WAYS
def test_files_that_stock_would_run_wrongly_are_errors(comfy, shallow, weights):
    with hosted.thin("wan") as (kind, (name,)), hosted.thin("sd15") as (_, (clip_l,)):
        state = state_of(shallow, name)

        def without(part):
            return saved(shallow, f"no {part}", {key: tensor for key, tensor in state.items() if part not in key})

        damaged = {**state, "encoder.block.1.layer.0.SelfAttention.o.weight": torch.full((256, 128), torch.nan)}
        for arguments, message in (
            (("wan", saved(shallow, "vae", {"decoder.conv_in.weight": torch.ones(2, 2)})), "seems to be a VAE"),
            (("flux", clip_l, "vae.safetensors"), "seems to be a VAE"),
            (("wan", without("block.1.layer.0.SelfAttention.q.")), r"lacks: umt5xxl\S*block.1.layer.0.SelfAttention.q"),
            (("wan", without("final_layer_norm")), r"lacks: umt5xxl\S*final_layer_norm"),
            (("wan", without("shared")), r"lacks: umt5xxl\S*shared"),
            (("wan", without("spiece")), "vocabulary"),
            (("wan", saved(shallow, "nan", damaged)), "NaN"),
            (("hidream", clip_l), "lacks: .*text_projection|could not be loaded"),
            (("sd3", name), "is UMT5-XXL, but type sd3 needs CLIP-L, CLIP-G and T5-XXL"),
        ):
            with pytest.raises(TriptychError, match=message):
                encode(hosted.load(*arguments, weights=weights))


def test_a_replaced_file_never_gives_the_old_result(comfy, shallow):
    changed = triptych.NODE_CLASS_MAPPINGS["TriptychLoadCLIP"].IS_CHANGED
    with hosted.thin("wan") as (kind, (original,)):
        state = state_of(shallow, original)
        name = saved(shallow, "replaced", state)
        old, before = hosted.load("wan", name), changed(clip_name=name, type="wan")
        first = encode(old)
        saved(shallow, "replaced", {**state, "shared.weight": -state["shared.weight"]})
        with pytest.raises(TriptychError, match="changed on disk"):
            encode(old)
        assert changed(clip_name=name, type="wan") != before
        assert error(compare((hosted.load("wan", name), hosted.stock(kind, [name])), encode)[0][0], first[0][0]) > 0.01


@pytest.mark.parametrize("quant", ["", "nvfp4_awq"])
def test_generation_keeps_no_float_copies_and_patches_no_weight_for_each_token(new_comfy, quant):
    from triptych.engine.linear import Weights

    kind = hosted_kinds.quantised("lumina2", quant) if quant else hosted_kinds.KINDS["lumina2"]
    with hosted_kinds.thin(kind) as names:
        stock, ours = hosted_kinds.stock(kind, names), hosted_kinds.ours(kind, names)
        name = kind_parity.write_lora(kind, stock)
        expected = kind_parity.with_unrounded_lora(stock, name) if quant else lora(name)(stock)
        for clip, reference, patched in ((ours, stock, 0), (lora(name)(ours), expected, 7)):
            kind_parity.release()
            with mock.patch.object(Weights, "tensor", autospec=True, side_effect=Weights.tensor) as whole:
                generated = hosted_kinds.use(kind, clip, "generate", seed=1, length=9)
            assert generated == hosted_kinds.use(kind, reference, "generate", seed=1, length=9)
            assert sum("proj" in call.args[1] for call in whole.call_args_list) <= 2 * patched


def test_auto_streams_on_a_cpu_and_lets_comfyui_hold_the_weights_on_a_gpu(new_comfy, shallow):
    import comfy.model_management as management

    free = [1 << 30]
    with hosted.thin("lumina2") as (kind, names):
        stock = hosted.stock(kind, names)
        expected = {prompt: encode(stock, prompt) for prompt in "abc"}
        generated = hosted_kinds.use(kind, stock, "generate")
        on_cpu = hosted_kinds.ours(kind, names, "auto")
        encode(on_cpu, "d")
        assert on_cpu.stats.weights == "streamed"
        hosted.restart()
        with hosted.simulated_gpu(free) as made_room:
            ours = hosted_kinds.ours(kind, names, "auto")
            assert_same(encode(ours, "a"), expected["a"])
            assert ours.stats.weights == "stock"
            free[0] = 16 << 30
            assert_same(encode(ours, "b"), expected["b"])
            assert ours.stats.weights == "stock"
            management.unload_all_models()
            made_room.reset_mock()
            free[0] = 0
            assert_same(encode(ours, "b"), expected["b"])
            assert ours.stats.passes == 0 and not made_room.called
            free[0] = 1 << 30
            assert_same(encode(ours, "c"), expected["c"])
            assert ours.stats.weights == "stock"
            assert hosted_kinds.use(kind, ours, "generate") == generated and ours.stats.weights == "stock"


def test_a_device_that_failed_its_check_fills_no_cache(new_comfy, shallow):
    from triptych.engine import selfcheck

    with hosted.thin("wan") as (kind, names), hosted.simulated_gpu([16 << 30]):
        ours, passes = hosted_kinds.ours(kind, names, "stock"), []
        for sound in (False, False, True, True):
            with mock.patch.object(selfcheck, "is_sound", return_value=sound):
                encode(ours, "a fox")
            passes.append(ours.stats.passes)
    assert passes == [1, 1, 1, 0]


def test_an_interrupt_leaves_nothing_behind(comfy, shallow):
    import comfy.model_management as management
    import comfy.utils

    with hosted.pair("lumina2") as clips:
        interrupt = mock.patch.object(comfy.utils.ProgressBar, "update_absolute")
        with interrupt as update, pytest.raises(management.InterruptProcessingException):
            update.side_effect = lambda done, total: done == 9 and management.interrupt_current_processing()
            encode(clips[0], "a red fox")
        compare(clips, text("a red fox"))
        assert clips[0].stats.passes == 1
