"""Sharing a simulated GPU with ComfyUI's own memory manager, with and without dynamic VRAM."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch

import hosted_kinds
from support import hosted
from support.simulated import FAKE, GIB

MIB = 1 << 20


@contextmanager
def gpu(unused, ram=64 * GIB, **settings):
    import comfy.model_management as management

    def free_memory(device=None, torch_free_too=False):
        free = ram if device == torch.device("cpu") else unused
        return (free, 0) if torch_free_too else free

    settings = {"get_free_memory": free_memory, "current_loaded_models": [], "MAX_PINNED_MEMORY": 32 * GIB, **settings}
    with ExitStack() as patches:
        for name, value in settings.items():
            patches.enter_context(mock.patch.object(management, name, value, create=True))
        patches.enter_context(mock.patch("psutil.virtual_memory", lambda: SimpleNamespace(available=ram, total=ram)))
        yield management


def loaded(management, vram, pinned=None):
    """A 14 GiB model in ComfyUI's list. With `pinned`, it is under dynamic VRAM."""
    from comfy.model_patcher import ModelPatcher

    class Model(ModelPatcher):
        def is_dynamic(self):
            return pinned is not None

        def loaded_size(self):
            return self.vram

        def loaded_ram_size(self):
            return self.pinned_ram

        def partially_unload(self, device_to, memory_to_free=0, **_):
            freed = min(self.vram, memory_to_free)
            self.vram -= freed
            return freed

        def partially_unload_ram(self, size, subsets=None):
            freed = min(self.pinned_ram, size)
            self.pinned_ram -= freed
            return freed

        unregister_inactive_pins = partially_unload_ram

        def detach(self, unpatch_all=True):
            self.vram = self.pinned_ram = 0

    model = Model(torch.nn.Module(), FAKE, torch.device("cpu"), size=14 * GIB)
    model.vram, model.pinned_ram = vram, pinned or 0
    model.model.dynamic_pins = {FAKE: {"active": False, "current_prompt": False}}
    entry = management.LoadedModel(model)
    entry.real_model, entry.model_finalizer = lambda: model.model, mock.Mock()
    management.current_loaded_models.append(entry)
    return model


def test_room_is_never_made_by_dropping_a_dynamic_model(new_comfy):
    from triptych.host.memory import HostMemory

    for smart_memory_is_off in (False, True):
        with gpu(100 * MIB, DISABLE_SMART_MEMORY=smart_memory_is_off) as management:
            idle, sampled = loaded(management, 0, pinned=14 * GIB), loaded(management, 7 * GIB, pinned=14 * GIB)
            ordinary = loaded(management, GIB)
            assert HostMemory().free(FAKE) == 7 * GIB + 100 * MIB
            HostMemory().make_room(600 * MIB, FAKE)
            assert ordinary.vram == GIB  # evicting pages will do
            HostMemory().make_room(9 * GIB, FAKE)
            assert ordinary.vram == 0 and idle.pinned_ram == sampled.pinned_ram == 14 * GIB
            assert [entry.model for entry in management.current_loaded_models] == [idle, sampled]


def test_without_dynamic_vram_only_the_shortfall_is_asked_for(comfy):
    from triptych.host.memory import HostMemory

    with gpu(100 * MIB) as management:
        model = loaded(management, 7 * GIB)
        HostMemory().make_room(600 * MIB, FAKE)
        assert model.vram == 7 * GIB - 500 * MIB


def test_weights_stay_on_the_gpu_only_if_no_page_is_evicted(new_comfy):
    from triptych.host.memory import HostMemory

    def answer(unused):
        with gpu(unused) as management:
            loaded(management, 12 * GIB, pinned=14 * GIB)
            return HostMemory().may_reside(9 * GIB, GIB, FAKE)

    assert answer(12 * GIB) and not answer(2 * GIB)  # though 14 GiB could be had


def test_a_plan_counts_a_pictures_rows_and_comfyuis_reserve(new_comfy):
    from triptych.engine import runner
    from triptych.host.hosted.call import Invocation

    picture = {"type": "image", "data": torch.zeros(()).expand(1, 2048, 2048, 3)}
    assert Invocation("", "encode_token_weights", {"qwen": [[(5, 1.0), (picture, 1.0)]]}, (), {}).rows >= 64 * 64
    planned = []
    with hosted.thin("wan") as (kind, names), mock.patch.object(runner, "place", wraps=runner.place) as place:
        for reserve in (0, 700 * MIB):
            with mock.patch("comfy.model_management.EXTRA_RESERVED_VRAM", reserve):
                hosted_kinds.use(kind, hosted_kinds.ours(kind, names), text=str(reserve)[0])
            planned.append(place.call_args.args[2])
    assert planned[1] - planned[0] == 700 * MIB


def test_keeping_an_encoder_takes_no_pinned_ram_from_other_models(new_comfy):
    from triptych.engine.transfer import Resident
    from triptych.host.memory import HostMemory

    with gpu(12 * GIB, ram=4 * GIB, TOTAL_PINNED_MEMORY=28 * GIB) as management:
        model, resident = loaded(management, 8 * GIB, pinned=14 * GIB), Resident(FAKE, 9 * GIB)
        HostMemory().keep(resident)
        assert resident.active and resident.registration.loaded_size() == 9 * GIB
        assert (model.vram, model.pinned_ram) == (8 * GIB, 14 * GIB)
        management.free_memory(13 * GIB, FAKE, keep_loaded=management.current_loaded_models[1:])
        assert not resident.active


def test_a_full_gpu_and_the_flag_against_pinning(new_comfy):
    from comfy.cli_args import args

    from triptych.host.memory import HostMemory

    with gpu(0, get_free_memory=mock.Mock(side_effect=RuntimeError("CUDA error: out of memory"))):
        assert HostMemory().free(FAKE) == 0 and not HostMemory().may_reside(1, 1, FAKE)
    assert HostMemory().may_pin()
    with mock.patch.object(args, "disable_pinned_memory", True):
        assert not HostMemory().may_pin()


def test_a_merge_on_another_device_reads_each_weight_once(comfy):
    import comfy.model_management as management

    from triptych.host.clip.lazy import LazyTensor, TensorSource

    read = mock.Mock(return_value=torch.arange(6.0).view(2, 3))
    moved = management.cast_to_device(
        LazyTensor.of((2, 3), torch.float32, TensorSource(read)), FAKE, torch.float32, copy=True
    )
    assert moved.tolist() == [[0, 1, 2], [3, 4, 5]] and read.call_count == 1
