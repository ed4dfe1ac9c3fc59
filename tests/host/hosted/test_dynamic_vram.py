"""The hosted CLIP under ComfyUI's own dynamic patcher. The device and comfy-aimdo's pages are simulated."""

import os
from contextlib import contextmanager
from unittest import mock

import torch
from test_hosted import clip_lora

import hosted_kinds
import kind_parity
from comfy_host import run
from support import hosted
from support.dynamic_vram import dynamic_vram
from support.parity import assert_same, encode, lora
from support.simulated import FAKE, GIB


def test_the_weights_stay_comfyuis_after_the_sampler_has_taken_their_pages(new_comfy):
    free = [16 * GIB]
    with hosted.thin("lumina2") as (kind, names):
        stock = hosted.stock(kind, names)
        expected = {prompt: encode(stock, prompt) for prompt in ("yes", "no", "later")}
        with dynamic_vram(free):
            ours = hosted.switched(kind, names)
            assert_same(encode(ours, "yes"), expected["yes"])
            (patcher,) = ours.get_models()
            assert ours.stats.weights == "stock" and patcher.is_dynamic() and not ours.stats.notices
            assert patcher.loaded_size() < patcher.model_size()
            free[0] = 0
            assert_same(encode(ours, "no"), expected["no"])
            assert ours.stats.weights == "stock"
            patcher.partially_unload(patcher.offload_device, GIB)  # the sampler takes the pages
            free[0] = GIB
            assert_same(encode(ours, "later"), expected["later"])
            assert ours.stats.weights == "stock" and ours.get_models() == [patcher]


def test_hooks(new_comfy, shallow):
    hooks = run("CreateHookLora", lora_name=clip_lora(shallow, "hosted hook", 7), strength_model=0, strength_clip=1)[0]

    def hooked(clip, schedule):
        return run("SetClipHooks", clip=clip, hooks=hooks, schedule_clip=schedule, apply_to_conds=False)[0]

    with hosted.thin("sd15") as (kind, names):
        expected = [encode(hooked(hosted_kinds.stock(kind, names), schedule)) for schedule in (False, True)]
        plain = encode(hosted.stock(kind, names))
        with dynamic_vram([16 * GIB]):
            for weights, held in (("auto", "stock"), ("stock", "stock"), ("streamed", "resident")):
                ours = hosted_kinds.ours(kind, names, weights)
                assert_same(encode(ours), plain)
                for schedule in (False, True):
                    hosted.restart()
                    with kind_parity.empty_cache():
                        assert_same(encode(clip := hooked(ours, schedule)), expected[schedule])
                    assert (clip.stats.weights, clip.stats.notices) == (held, [])


def test_generation_counts_as_the_running_workflows(new_comfy):
    import comfy.model_patcher

    with hosted.thin("lumina2") as (kind, names):
        expected, marks = hosted_kinds.use(kind, hosted.stock(kind, names), "generate"), []
        with dynamic_vram([GIB]):
            ours = hosted.switched(kind, names)

            def look(module, inputs):
                marks.extend(one.model.dynamic_pins[FAKE]["current_prompt"] for one in ours.get_models())

            with torch.nn.modules.module.register_module_forward_pre_hook(look):
                assert hosted_kinds.use(kind, ours, "generate") == expected
            assert marks and all(marks) and ours.stats.weights == "stock"
            pins = ours.get_models()[0].model.dynamic_pins[FAKE]
            assert not pins["current_prompt"]
            comfy.model_patcher.PromptModelTracker().add([ours])  # as for each output of the next run
            assert pins["current_prompt"]


def test_streamed_generation_may_use_pages_that_can_be_evicted(new_comfy):
    from test_memory import loaded

    from triptych.weights.weight import Weight

    def counted(*args, tiles=Weight.tiles):
        reads[-1] += 1  # only once the tiles are really taken
        yield from tiles(*args)

    with hosted.thin("lumina2") as (kind, names), dynamic_vram([0]):
        import comfy.model_management as management

        with mock.patch.object(management, "current_loaded_models", []):
            loaded(management, 7 * GIB, pinned=GIB)
            ours, reads = hosted_kinds.ours(kind, names, "streamed"), []
            for length in (1, 4, 9):
                reads.append(0)
                with mock.patch.object(Weight, "tiles", counted):
                    hosted_kinds.use(kind, ours, "generate", length=length)
    assert 0 < reads[1] == reads[2]  # the stored weights stayed on the device


def test_comfyui_holds_the_weights_under_a_lora_too_unless_the_setting_says_to_stream(new_comfy):
    with hosted.thin("wan_fp8_scaled") as (kind, names):
        name = kind_parity.write_lora(kind, stock := hosted_kinds.stock(kind, names))
        unrounded = encode(kind_parity.with_unrounded_lora(stock, name))
        for free in (GIB, 64 * GIB):
            with dynamic_vram([free]), kind_parity.empty_cache():
                assert_same(
                    encode(ours := lora(name)(hosted.switched(kind, names))),
                    encode(lora(name)(hosted_kinds.stock(kind, names))),
                )
                assert ours.stats.weights == "stock"
                with mock.patch.dict(os.environ, TRIPTYCH_STREAM_WEIGHTS="1"):
                    assert_same(encode(ours := lora(name)(hosted.switched(kind, names))), unrounded)
                assert ours.stats.passes and ours.stats.weights != "stock" and not ours.get_models()


def test_streamed_generation_reads_weights_outside_a_recorded_step(new_comfy):
    """Newer versions record a decoding step's allocations, and nothing that is made in one may outlive it."""
    from triptych.weights.weight import Weight

    paused, reads = [], []

    @contextmanager
    def pause():
        paused.append(True)
        yield
        paused.pop()

    def tiles(*args, read=Weight.tiles):
        reads.append(bool(paused))
        return read(*args)

    with hosted.thin("lumina2") as (kind, names), dynamic_vram([8 * GIB]):
        ours = hosted_kinds.ours(kind, names, "streamed")
        hosted_kinds.use(kind, ours)  # the self-check reads too
        with (
            mock.patch("comfy.model_prefetch.pause_malloc_graph", pause, create=True),
            mock.patch.object(Weight, "tiles", tiles),
        ):
            hosted_kinds.use(kind, ours, "generate", length=4)
    assert reads and all(reads)
