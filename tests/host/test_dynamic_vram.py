"""The hosted CLIP under ComfyUI's own dynamic patcher. The device and comfy-aimdo's pages are simulated."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from test_hosted import clip_lora

import hosted_kinds
import kind_parity
from comfy_host import run
from support import hosted
from support.parity import assert_same, encode, lora
from support.simulated import FAKE, GIB


class Pages:
    """A model's pages in VRAM. Only half are ever used, as when blocks are skipped."""

    def __init__(self, *args):
        self.size = self.used = 0

    def alloc(self, size):
        self.size += size
        self.prioritize()
        return self, self.size - size, size

    def prioritize(self):
        self.used = self.size // 2

    def loaded_size(self):
        return self.used

    def free_memory(self, size):
        freed, self.used = self.used, 0
        return freed


@contextmanager
def dynamic_vram(free):
    """As main.py sets it up. Tensors on the device say that they are on the CPU, so stock's layers cast them there."""
    import comfy.memory_management
    import comfy.model_management as management
    import comfy.model_patcher as patchers
    import comfy_aimdo.host_buffer
    import comfy_aimdo.model_vbar

    changes = (
        (patchers, "CoreModelPatcher", patchers.ModelPatcherDynamic),
        (comfy.memory_management, "aimdo_enabled", True),
        (comfy.utils, "load_safetensors", lambda path: (comfy.utils.safetensors.torch.load_file(path), None)),
        (management, "is_device_cpu", lambda device: device == torch.device("cpu")),
        (comfy_aimdo.host_buffer, "HostBuffer", lambda *_: SimpleNamespace(size=0, truncate=lambda *_, **__: None)),
        (comfy_aimdo.model_vbar, "ModelVBAR", Pages),
        (comfy_aimdo.model_vbar, "vbars_analyze", lambda *_: 0),
    )
    with ExitStack() as stack:
        for owner, name, value in changes:
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.callback(kind_parity.release)
        yield stack.enter_context(hosted.simulated_gpu(free))


def test_the_weights_stay_comfyuis_while_the_used_pages_do(new_comfy):
    free = [16 * GIB]
    with hosted.thin("lumina2") as (kind, names):
        stock = hosted.stock(kind, names)
        expected = {prompt: encode(stock, prompt) for prompt in ("yes", "no", "later")}
        with dynamic_vram(free) as made_room:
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
            made_room.reset_mock()
            assert_same(encode(ours, "later"), expected["later"])
            assert ours.stats.weights == "streamed" and not made_room.called


def test_hooks(new_comfy, shallow):
    hooks = run("CreateHookLora", lora_name=clip_lora(shallow, "hosted hook", 7), strength_model=0, strength_clip=1)[0]

    def hooked(clip, schedule):
        return run("SetClipHooks", clip=clip, hooks=hooks, schedule_clip=schedule, apply_to_conds=False)[0]

    with hosted.thin("sd15") as (kind, names):
        expected = [encode(hooked(hosted_kinds.stock(kind, names), schedule)) for schedule in (False, True)]
        plain = encode(hosted.stock(kind, names))
        with dynamic_vram([16 * GIB]):
            for weights, held in (("auto", "streamed"), ("stock", "stock")):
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

    with hosted.thin("lumina2") as (kind, names), dynamic_vram([0]):
        import comfy.model_management as management

        with mock.patch.object(management, "current_loaded_models", []):
            loaded(management, 7 * GIB, pinned=GIB)
            ours, reads = hosted_kinds.ours(kind, names, "streamed"), []
            for length in (1, 4, 9):
                with mock.patch.object(Weight, "tiles", autospec=True, side_effect=Weight.tiles) as read:
                    hosted_kinds.use(kind, ours, "generate", length=length)
                reads.append(read.call_count)
    assert reads[1] == reads[2]  # the stored weights stayed on the device


def test_a_lora_on_a_quantised_file_gives_one_result_whatever_is_free(new_comfy):
    with hosted.thin("wan_fp8_scaled") as (kind, names):
        name, results = kind_parity.write_lora(kind, hosted_kinds.stock(kind, names)), []
        for free in (GIB, 64 * GIB):
            with dynamic_vram([free]), kind_parity.empty_cache():
                encode(ours := hosted.switched(kind, names))
                assert ours.stats.weights == ("stock" if free > GIB else "streamed")
                results.append(encode(lora(name)(ours)))
    assert_same(*results)
