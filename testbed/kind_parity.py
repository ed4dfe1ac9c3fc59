"""Take one kind of text encoder through the same steps with stock's loader and with ours. Runs inside ComfyUI."""

import gc
import os
import tempfile
import traceback
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

import comfy_host
import hosted_kinds
from hosted_kinds import PROMPTS, VARIANTS

LIMIT = 1e-4
_STRENGTH = 0.8


@dataclass(frozen=True)
class Step:
    input: str = "text"
    text: str = PROMPTS[1]
    seed: int = 0
    length: int = 3
    change: str = ""  # "lora" or "clip skip"

    def __str__(self):
        encoded = " encoded" if self.length == 0 else ""
        return f"{self.input}{encoded} {self.change} seed {self.seed} {self.text[-16:]!r}"


_WEIGHTED = Step(text=PROMPTS[0])


def revisited(first):
    """A, B, A shows state that is kept on the model. The edit then reuses A's rows, where a shortcut does so."""
    return [first, replace(first, seed=1), first, replace(first, text=f"{first.text} at night")]


def steps_of(kind):
    import comfy.ops
    import comfy.sd

    if kind.name in VARIANTS:
        return [*(Step(input, length=2) for input in kind.inputs), Step(length=2, change="lora")]
    steps = []
    if "text" in kind.inputs:
        steps += [_WEIGHTED, Step(), _WEIGHTED, Step(text=f"{PROMPTS[1]} at night"), Step(text="")]
        steps += [Step(change="clip skip")] if kind.clip_skip else []
    for input in kind.inputs:
        if not input.startswith("generate"):
            steps += revisited(Step(input)) if input != "text" else []
        elif hasattr(comfy.sd.CLIP, "generate"):
            steps += [Step(input, seed=0 if input == "generate" else 1)]
            if input != "generate" and "text" in kind.inputs and "image" not in kind.inputs:
                steps += revisited(Step(input, length=0))  # a few tokens say little about a tower's numbers
    first = Step(kind.inputs[0])
    if not kind.files[0].quant or hasattr(comfy.ops, "mixed_precision_ops"):  # see `with_unrounded_lora`
        steps.append(replace(first, change="lora"))
    return [*steps, replace(first, text="a boat on the lake")]


def write_lora(kind, clip):
    """On each matrix of every first block, in ComfyUI's generic naming."""
    import folder_paths

    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, module in clip.cond_stage_model.named_modules():
        first_block = next((part for part in name.split(".") if part.isdigit()), None) == "0"
        chosen = first_block or "text_embedding_projection" in name
        if kind.files[0].quant:
            chosen = first_block and getattr(module, "layout_type", None)
        if chosen and type(module).__name__ == "Linear":
            down = torch.randn(2, module.in_features, generator=generator) * module.in_features**-0.5
            up = torch.randn(module.out_features, 2, generator=generator) / 10
            tensors |= {f"text_encoders.{name}.lora_down.weight": down, f"text_encoders.{name}.lora_up.weight": up}
    path = Path(folder_paths.models_dir, "loras", f"thin_{kind.name}.safetensors")
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: tensor.half() for key, tensor in tensors.items()}, path)
    return path.name


def with_unrounded_lora(clip, lora):
    """Stock quantises a patched weight again, with random rounding, which moves a token by 10% and more. Ours does not.

    So on quantised files the reference is stock with the LoRA added to each weight as it is decoded.
    """
    import folder_paths

    clip, tensors = clip.clone(), load_file(folder_paths.get_full_path("loras", lora))
    for stem in {key.rpartition(".lora_")[0] for key in tensors}:
        change = _STRENGTH * tensors[f"{stem}.lora_up.weight"].float() @ tensors[f"{stem}.lora_down.weight"].float()
        clip.patcher.add_weight_wrapper(f"{stem.removeprefix('text_encoders.')}.weight", change.add)
    return clip


def take(kind, clip, step, lora):
    """(the result, the CLIP that gave it)"""
    if step.change == "lora":
        strengths = {"strength_model": 0, "strength_clip": _STRENGTH}
        clip = comfy_host.run("LoraLoader", model=None, clip=clip, lora_name=lora, **strengths)[1]
    elif step.change == "clip skip":
        clip = comfy_host.run("CLIPSetLastLayer", clip=clip, stop_at_clip_layer=-2)[0]
    return hosted_kinds.use(kind, clip, step.input, step.text, step.seed, step.length), clip


def error(ours, stock, where="result"):
    """The largest relative error of any token. Anything but a float tensor must be equal, or this raises."""
    assert type(ours) is type(stock), f"{where} is {type(ours).__name__}, and stock's is {type(stock).__name__}"
    if isinstance(stock, dict):
        assert ours.keys() == stock.keys(), f"{where} has {list(ours)}, and stock's has {list(stock)}"
        return max((error(ours[key], stock[key], key) for key in stock), default=0.0)
    if isinstance(stock, list | tuple):
        assert len(ours) == len(stock), f"{where} has {len(ours)} items, and stock's has {len(stock)}"
        return max((error(*pair, where) for pair in zip(ours, stock, strict=True)), default=0.0)
    if not torch.is_tensor(stock):
        assert ours == stock, f"{where} has {ours} where stock's has {stock}"
        return 0.0
    forms = [f"{tensor.dtype} {list(tensor.shape)}" for tensor in (ours, stock)]
    assert forms[0] == forms[1], f"{where} is {forms[0]}, and stock's is {forms[1]}"
    if not stock.is_floating_point() or stock.numel() == 0:
        assert torch.equal(ours, stock), f"{where} differs from stock's"
        return 0.0
    assert stock.isfinite().all() and ours.isfinite().all(), f"{where} is not finite"
    differences = (ours.float() - stock.float()).norm(dim=-1)
    return (differences / stock.float().norm(dim=-1).clamp(min=1e-20)).max().item()


def _differs(one, other):
    try:
        return error(one, other) > 10 * LIMIT
    except AssertionError:
        return True


def release():
    import comfy.model_management

    with torch.inference_mode():
        comfy.model_management.unload_all_models()
    gc.collect()


def stock_results(kind, names, steps):
    """({step: result}, the LoRA's name)"""
    clip = hosted_kinds.stock(kind, names)
    lora = write_lora(kind, clip)
    results = {}
    for step in sorted(dict.fromkeys(steps), key=lambda step: step.change):
        if step.change == "lora" and kind.files[0].quant:
            release()
            results[step] = take(kind, with_unrounded_lora(clip, lora), replace(step, change=""), lora)[0]
        else:
            results[step] = take(kind, clip, step, lora)[0]
    for step, result in results.items():  # a step that changes nothing would prove nothing
        plain = replace(step, seed=0, change="")
        if step != plain and step.change != "clip skip" and plain in results:
            assert _differs(result, results[plain]), f"stock gives the same for {step} as for {plain}"
    return results, lora


def cause():
    return traceback.format_exc(-4)[:2500]


@dataclass
class Report:
    error: float = 0.0  # the largest of any step that passed
    weights: str = "streamed"  # or stock, if ComfyUI held them for any step
    failures: list = field(default_factory=list)
    notices: list = field(default_factory=list)

    def compare(self, kind, clip, step, expected, lora, known=False):
        try:
            result, used = take(kind, clip, step, lora)
            found = error(result, expected)
            assert found <= LIMIT, f"a token is {found:.1e} from stock's"
            assert not (known and used.stats.passes), "it was computed again, and not taken from the cache"
        except Exception as problem:
            why = str(problem) if isinstance(problem, AssertionError) else cause()
            self.failures.append(f"{step}{' after a restart' if known else ''}: {why}")
            return
        self.error = max(self.error, found)
        if used.stats.passes:
            self.notices += [notice for notice in used.stats.notices if notice not in self.notices]
            self.weights = "stock" if used.stats.weights == "stock" else self.weights


@contextmanager
def empty_cache():
    from triptych.engine.cache import CACHE

    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TRIPTYCH_CACHE_DIR=folder):
        CACHE.forget()
        yield CACHE


def check(kind, weights="streamed", steps=None):
    """Takes stock through the steps, then ours, then a new one of ours that has only the cache on disk."""
    steps, report = steps or steps_of(kind), Report()
    with hosted_kinds.thin(kind) as names, empty_cache() as cache:
        expected, lora = stock_results(kind, names, steps)
        for known in (False, True):
            release()
            cache.forget()
            clip = hosted_kinds.ours(kind, names, weights)
            for step in sorted(expected, key=lambda step: step.change) if known else steps:
                report.compare(kind, clip, step, expected[step], lora, known)
            del clip
    release()
    return report
