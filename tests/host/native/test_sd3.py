"""Our CLIP through stock's nodes, against stock's CLIP.

Each way of using a CLIP runs in every ComfyUI. Its variations, which differ only in our code, run in the new ones.
"""

import gc
import itertools
import shutil
import weakref
import zlib
from contextlib import suppress
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import random_files
from comfy_host import add_nodes, our_clip, run
from support.checks import assert_close, error
from support.parity import LONG, SD3, WEIGHTED, assert_same, both, compare, encode, lora, node, text
from support.sparse import LAST_ROWS, save_sparse
from support.stock import fresh_stock
from triptych import TriptychError

SUBSETS = [subset for count in (1, 2) for subset in itertools.combinations(SD3, count)]
fox = text("a red fox")  # half the work of `encode`, whose weights need the empty prompt too


def compare_subset(shallow, files, *more_prompts):
    _, stock = both(shallow, files=files)
    loaders = {
        "l": ("TriptychLoadClipL", "clip_l"),
        "g": ("TriptychLoadClipG", "clip_g"),
        "t5": ("TriptychLoadT5XXL", "t5xxl"),
    }
    encoders = {
        loaders[f][1]: run(loaders[f][0], name=shallow.name(f), device="auto", precision="auto")[0] for f in files
    }
    clips = run("TriptychSD3", **encoders)[0], stock
    for prompt in (f"(embedding:all:1.2), a (fox:0.8) embedding:only_l {WEIGHTED} (b:2) embedding:sd2", *more_prompts):
        compare(clips, text(prompt))


def test_all_three_encoders(comfy, shallow):
    compare_subset(shallow, SD3, "", LONG)


@pytest.mark.parametrize("files", SUBSETS, ids="+".join)
def test_each_subset(new_comfy, shallow, files):
    compare_subset(shallow, files)


def test_no_encoder(comfy, shallow):
    _, stock = both(shallow, files=("g",), fresh=True)
    stock.cond_stage_model.clip_g = None
    compare((run("TriptychSD3")[0], stock), encode)


def test_the_sd3_node(comfy, shallow):
    clips = both(shallow)
    for texts in ((LONG, WEIGHTED, "a dog"), ("", "", "a dog"), ("", LONG, ""), ("", "", "")):
        for padding in ("none", "empty_prompt"):
            inputs = dict(zip(("clip_l", "clip_g", "t5xxl"), texts, strict=True))
            compare(clips, node("CLIPTextEncodeSD3", empty_padding=padding, **inputs))


def test_clip_skip_and_tokenizer_options(comfy, shallow):
    clips = both(shallow)
    for layer in (-1, -2, -3, -24):
        compare(clips, node("CLIPSetLastLayer", stop_at_clip_layer=layer), encode if layer == -1 else fox)
    for padding, length in ((0, 0), (3, 0), (1, 200)):
        compare(
            both(shallow, files=("t5",)), node("T5TokenizerOptions", min_padding=padding, min_length=length), encode
        )
    compare(clips, lambda clip: clip.encode_from_tokens_scheduled(clip.tokenize("a fox"), unprojected=True))


@pytest.mark.parametrize(
    "files", [("l_fp32", "t5_fp32"), ("l", "t5_bf16"), ("l", "t5_fp8"), ("l", "t5_e5m2"), ("l_long",)], ids="+".join
)
def test_storage_dtypes_with_and_without_a_lora(new_comfy, shallow, files):
    clips = both(shallow, files=files, target="sd15" if "l_long" in files else "sd3")
    compare(clips, text(LONG) if "l_long" in files else fox)
    compare(clips, lora(shallow.lora()), fox)


def compare_under_flag(shallow, flag):
    from comfy.cli_args import args

    default = encode(our_clip("sd3", shallow.name("l_fp32"), shallow.name("t5_fp32")), "a red fox")[0][0]
    with mock.patch.object(args, flag, True):
        assert error(compare(both(shallow, files=("l_fp32", "t5_fp32"), fresh=True), fox)[0][0], default) > 1e-4


def test_the_fp8_flag_for_text_encoders(comfy, shallow):
    compare_under_flag(shallow, "fp8_e4m3fn_text_enc")


@pytest.mark.parametrize("flag", ["bf16_text_enc", "fp32_text_enc"])
def test_the_other_flags_for_text_encoders(new_comfy, shallow, flag):
    compare_under_flag(shallow, flag)


def test_scaled_fp8_and_what_we_write(comfy, shallow):
    compare(both(shallow, files=("l", "t5_scaled")), encode)
    for kind in ("scaled fp8", "bf16"):
        names = []
        for name in ("l", "t5"):
            (encoder,) = run("TriptychLoadEncoder", name=shallow.name(name), device="cpu", precision="auto")
            run(
                "TriptychSaveEncoder",
                encoder=encoder,
                name=f"{name} {kind}",
                format=f"safetensors {kind}",
                overwrite=True,
            )
            names.append(f"{name} {kind}.safetensors")
            (shallow.base / "output/clip" / names[-1]).replace(shallow.folder("text_encoders") / names[-1])
        written = compare((our_clip("sd3", *names), fresh_stock("sd3", *names)), fox)
        assert error(written[0][0], fox(our_clip("sd3", shallow.name("l"), shallow.name("t5")))[0][0]) < 0.15
        for name in names:
            with suppress(PermissionError):  # Windows keeps a file that stock has mapped
                (shallow.folder("text_encoders") / name).unlink()


def descaled(state):
    weights = {key: tensor.float() for key, tensor in state.items() if "scale" not in key}
    return {key: tensor * state.get(key.removesuffix("weight") + "scale_weight", 1) for key, tensor in weights.items()}


def test_a_clips_scales_are_applied_though_stock_ignores_them(new_comfy, shallow):
    save_file(descaled(load_file(shallow.path("l_scaled"))), shallow.folder("text_encoders") / "l_decoded.safetensors")
    ours, stock = (encode(clip)[0][0] for clip in both(shallow, "sd15", ["l_scaled"]))
    decoded = encode(fresh_stock("sd15", "l_decoded.safetensors"))[0][0]  # which stock rounds to fp16
    assert error(ours, decoded) < 5e-3 and error(stock, decoded) > 0.5


def test_loras(comfy, shallow):
    clips = both(shallow)
    plain, patched = compare(clips, encode)[0], compare(clips, lora(shallow.lora()), encode)[0]
    for part in ((slice(77), slice(768)), (slice(77), slice(768, 2048)), (slice(77, None),)):
        assert error(patched[0][0][part], plain[0][0][part]) > 0.01
    compare(clips, lora(shallow.lora(), 0.3), lora(shallow.lora("second", 7), -1), fox)
    compare(clips, lora(shallow.lora("unmatched", stems={"lora_unet_x": (4, 4)})), fox)
    compare(clips, node("CLIPAttentionMultiply", q=1.1, k=0.9, v=1.2, out=0.8), fox)
    compare(clips, fox)


def decoded_t5(shallow, name):
    """The name of a float32 copy that Triptych had no part in. Of the table it has only the rows of frequent words."""
    path, rows = shallow.path(name), 2048 + LAST_ROWS
    if path.suffix == ".gguf":
        model, state = shallow.model(name), {}
        for key in model.parameters:  # the library's reader would spend seconds on the file's vocabulary
            (tensor,) = random_files.pending_tensors(model, key, key, "Q5_K", seed=0)
            data = np.frombuffer(b"".join(tensor.pieces()), np.uint8).reshape(*tensor.shape[:-1], -1)
            data = data[:rows] if key == "shared.weight" else data
            state[key] = torch.tensor(gguf.dequantize(data, gguf.GGMLQuantizationType[tensor.dtype]))
    else:
        stored = load_file(path)
        stored["shared.weight"] = stored["shared.weight"][:rows]
        state = descaled(stored)
    path = path.with_name(f"{name} decoded.safetensors")
    path.unlink(missing_ok=True)  # the other ComfyUI's, which may still have it mapped
    return save_sparse(path, state, {"shared.weight": 32128}).name


@pytest.mark.parametrize("name", ["t5_scaled", "t5_q5"])
def test_loras_on_quantised_files(new_comfy, shallow, name):
    from comfy.cli_args import args

    patch = lora(shallow.lora("t5", stems={"lora_te1_encoder_block_1_layer_1_DenseReluDense_wo": (4096, 256)}))
    dog = text("a (red:1.2) dog")
    with mock.patch.object(args, "fp32_text_enc", True):
        clips = our_clip("sd3", shallow.name(name)), fresh_stock("sd3", decoded_t5(shallow, name))
        assert error(compare(clips, patch, dog)[0][0], dog(clips[0])[0][0]) > 0.01


def scheduled(shallow):
    hooks = run("CreateHookLora", lora_name=shallow.lora("second", 7), strength_model=0, strength_clip=1)[0]
    frames = run("CreateHookKeyframe", strength_mult=1.0, start_percent=0.0)[0]
    frames = run("CreateHookKeyframe", strength_mult=0.4, start_percent=0.5, prev_hook_kf=frames)[0]
    hooks = run("SetHookKeyframes", hooks=hooks, hook_kf=frames)[0]
    return node("SetClipHooks", hooks=hooks, schedule_clip=True, apply_to_conds=True)


def test_scheduled_hooks(comfy, shallow):
    ours, stock = both(shallow)
    early, late = compare((ours, stock), lora(shallow.lora()), lambda clip: scheduled(shallow)(clip), encode)
    assert error(early[0], late[0]) > 0.01
    compare((ours, stock), fox)


def patched_pairs(shallow, files, other_files):
    first = [lora(shallow.lora())(clip) for clip in both(shallow, files=files, fresh=True)]
    second = [lora(shallow.lora("second", 7))(clip) for clip in both(shallow, files=other_files, fresh=True)]
    return first, second


def merged(a, b):
    return fox(run("CLIPMergeSimple", clip1=a, clip2=b, ratio=0.3)[0])


def test_a_merge_of_all_three_encoders(new_comfy, shallow):
    (ours, stock), (our_other, other) = patched_pairs(shallow, SD3, ("l_other", "g", "t5_bf16"))
    assert_same(merged(ours, our_other), merged(stock, other))


def test_merges_with_stocks_clip(comfy, shallow):
    """On CLIP-L alone, since each merge goes over whole tables."""
    (ours, stock), (our_other, other) = patched_pairs(shallow, ["l"], ["l_other"])
    expected = merged(stock, other)
    assert_same(merged(ours, other), expected)
    assert_same(merged(stock, our_other), expected)


def digests(path):
    tensors = {key: tensor for key, tensor in load_file(path).items() if "logit_scale" not in key}
    return {key: (t.dtype, t.shape, zlib.crc32(t.view(torch.uint8).numpy())) for key, t in tensors.items()}


def test_saving_and_extraction(comfy, shallow):
    import folder_paths

    output, saved = Path(folder_paths.get_output_directory(), "saved"), []
    for clip in both(shallow):
        patched = lora(shallow.lora())(clip)
        run("CLIPSave", clip=patched, filename_prefix="saved/clip")
        saved.append({path.name: digests(path) for path in output.iterdir()})
        shutil.rmtree(output)
    assert len(saved[0]) == 3 and saved[0] == saved[1]
    ours = our_clip("sd15", shallow.name("l"))
    difference = run("CLIPMergeSubtract", clip1=our_clip("sd15", shallow.name("l_other")), clip2=ours, multiplier=1.0)[
        0
    ]
    options = {"rank": 4, "lora_type": "full_diff", "bias_diff": True}
    run("LoraSave", filename_prefix="saved/lora", text_encoder_diff=difference, **options)
    (path,) = output.iterdir()
    key = "text_model.encoder.layers.1.mlp.fc1"
    expected = load_file(shallow.path("l_other"))[f"{key}.weight"] - load_file(shallow.path("l"))[f"{key}.weight"]
    assert_close(load_file(path)[f"text_encoders.clip_l.transformer.{key}.diff"], expected)
    path.unlink()


def test_what_we_cannot_honour_raises(comfy, shallow):
    clip = our_clip("sd3", shallow.name("l"))
    for change in (
        lambda patcher: patcher.set_injections("bypass_lora", [object()]),
        lambda patcher: patcher.add_weight_wrapper("clip_l.transformer.text_projection.weight", abs),
        lambda patcher: patcher.add_object_patch("clip_l.transformer.forward", abs),
    ):
        change((changed := clip.clone()).patcher)
        with pytest.raises(TriptychError, match="cannot do"):
            encode(changed)
    with pytest.raises(TriptychError, match="only encodes prompts"):
        clip.generate(clip.tokenize("a"))
    with pytest.raises(TriptychError, match="text only"):
        clip.tokenize("a", images=[torch.zeros(1, 8, 8, 3)])
    assert encode(clip)[0][0].shape == (1, 77, 4096)


def test_progress_and_interrupts(comfy, shallow):
    import comfy.model_management as management
    import comfy.utils

    ours, stock = both(shallow, files=("t5",))
    seen = []

    def update(bar, value, total):
        seen.append((value, total))
        if len(seen) == 2:
            management.interrupt_current_processing()

    with mock.patch.object(comfy.utils.ProgressBar, "update_absolute", update):
        with pytest.raises(management.InterruptProcessingException):
            encode(ours)
        compare((ours, stock), encode)
    assert seen == [(0, 3), (1, 3), (0, 3), (1, 3), (2, 3), (3, 3)]


def test_the_cache_knows_loras_by_content(comfy, shallow):
    from triptych.encoders import encoder

    def passes(*steps):
        clip = our_clip("sd3", *map(shallow.name, SD3))
        with mock.patch.object(encoder, "forward", wraps=encoder.forward) as forward:
            for step in (*steps, fox):
                clip = step(clip)
        return [call.args[0].part for call in forward.call_args_list]

    everything = ["clip_l", "clip_g", "t5"]
    only_l = shallow.lora("only_l", stems={"lora_te1_text_model_encoder_layers_0_mlp_fc1": (256, 768)})
    assert [passes(), passes(), passes(lora(only_l)), passes(lora(only_l))] == [everything, [], ["clip_l"], []]
    assert passes(lora(only_l, 0.7)) == ["clip_l"]
    assert [passes(scheduled(shallow)), passes(scheduled(shallow))] == [everything * 2, []]

    def merge(clip):
        return run("CLIPMergeSimple", clip1=clip, clip2=our_clip("sd3", shallow.name("l_other")), ratio=0.5)[0]

    assert [passes(merge), passes(merge)] == [["clip_l"], []]


def test_a_skeleton_goes_with_its_patchers(comfy, shallow):
    import comfy.model_management as management

    gc.collect()
    gc.disable()
    try:
        clip = lora(shallow.lora())(our_clip("sd3", shallow.name("l")))
        management.load_models_gpu([clip.patcher])
        encode(clip)
        skeleton = weakref.ref(clip.cond_stage_model)
        del clip
        assert skeleton() is None
    finally:
        gc.enable()


def test_select_clip_device(new_comfy, shallow):
    add_nodes("nodes_multigpu")
    clips = [lora(shallow.lora())(clip) for clip in both(shallow)]
    compare(clips, node("SelectCLIPDevice", device="cpu"), fox)
    moved = clips[0].clone()
    moved.patcher = moved.patcher.deepclone_multigpu(new_load_device=torch.device("cpu", 1))
    assert ", cpu:1, " in run("TriptychEncode", clip=moved, text="a")[1]
    compare((moved, clips[1]), node("CLIPSetLastLayer", stop_at_clip_layer=-3), fox)
