"""What prompt weights must compute, worked out another way than the node's. Runs inside ComfyUI.

A word's rows are found by encoding the sentence with another word in its place, the text's attention layers by their
names, and the attention is written out in full.
"""

import re
from contextlib import ExitStack
from functools import cache
from os.path import commonprefix

import torch

import hosted_kinds
import tiny_diffusion
from comfy_host import run
from support import hosted
from tiny_diffusion import MODELS

_TEXT_ATTENTION = {
    "NextDiT": r"layers\.\d+\.attention",
    "SingleStreamDiT": r"blocks\.\d+\.attn",
    "QwenImageTransformer2DModel": r"transformer_blocks\.\d+\.attn",
    "Flux": r"(double|single)_blocks\.\d+",
    "MiniMaxH3Model": r"blocks\.\d+\.attn",
    "LTXAVModel": r"transformer_blocks\.\d+\.(audio_)?attn2",
    "Anima": r"blocks\.\d+\.cross_attn",
    **dict.fromkeys(("WanModel", "VaceWanModel", "CameraWanModel"), r"(vace_)?blocks\.\d+\.cross_attn"),
}
_WAN_PICTURE_KEYS = 257
_EDIT_TEMPLATE = (
    "<|im_start|>system\nChange the color.<|im_end|>\n<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>{}"
    "<|im_end|>\n<|im_start|>assistant\n"
)


@cache
def model_of(name):
    """Shared between tests, so only clones may be changed."""
    with torch.inference_mode():
        return tiny_diffusion.random_model(MODELS[name])


@cache
def stock_clip(kind):
    with hosted.thin(kind) as thin:
        clip = hosted.stock(*thin)
        for config in (module.config for module in clip.cond_stage_model.modules() if hasattr(module, "config")):
            # Its class has the thin sizes only inside this block.
            vars(config).update({name: getattr(config, name) for name in dir(config) if not name.startswith("_")})
    for own in vars(clip.tokenizer).values():  # hundreds of rows of padding would take most of the time
        if kind != "wan" and (getattr(own, "min_length", None) or 0) > 64:
            own.min_length = 64
    return clip


def pair_of(name):
    return model_of(name), stock_clip(MODELS[name].encoder)


def weighted(model, clip, **options):
    return run("TriptychPromptWeights", model=model, clip=clip, **options)


def encode(clip, text, media="text"):
    if media == "image":
        with torch.inference_mode():
            tokens = clip.tokenize(text, images=[hosted_kinds.image(0)], llama_template=_EDIT_TEMPLATE)
            return clip.encode_from_tokens_scheduled(tokens)
    return hosted_kinds.use(hosted_kinds.KINDS["z_image"], clip, media, text)


encode_once = cache(encode)


def sample(name, model, positive, negative=None, batch=1, shapes=None):
    """Two steps of stock's KSampler, as one row for each picture of the batch."""
    settings = {"seed": 1, "steps": 2, "sampler_name": "euler", "scheduler": "simple", "cfg": 3.0 if negative else 1.0}
    empty = tiny_diffusion.empty_latent(shapes or MODELS[name].latents, batch)
    (latent,) = run(
        "KSampler", model=model, positive=positive, negative=negative or positive, latent_image=empty, **settings
    )
    samples = latent["samples"]
    return torch.cat([part.flatten(1) for part in (samples.unbind() if samples.is_nested else [samples])], 1)


def _ids(clip, text):
    tokens = clip.tokenize(text)
    (chunk,) = tokens.get("t5xxl") or next(iter(tokens.values()))
    return [token for token, _ in chunk if token not in (0, 151643)]  # without padding


def rows_of(clip, text, phrase, media="text"):
    """Return the rows of the phrase where it first stands in the text."""
    other = text.replace(phrase, "zebra", 1)
    ours, theirs = _ids(clip, text), _ids(clip, other)
    first = len(commonprefix([ours, theirs]))
    count = len(ours) - first - len(commonprefix([ours[::-1], theirs[::-1]]))
    if not any("t5" in key for key in clip.tokenize("")):  # a language model's rows do not see the later words
        ours, theirs = (encode_once(clip, one, media)[0][0][0] for one in (text, other))
        same = [(a - b).norm() < 1e-3 * a.norm() for a, b in zip(ours, theirs, strict=False)]
        first = same.index(False)
    return range(first, first + count)


def weights_by_key(name, clip, text, weights, media="text", offset=0):
    """Return {key: weight} for a plain sentence and {phrase: weight}."""
    if name in ("flux2", "klein"):
        offset = 512 - encode_once(clip, text, media)[0][0].shape[1]
    return {offset + row: w for phrase, w in weights.items() for row in rows_of(clip, text, phrase, media)}


def _dense(q, k, v, heads, mask, weights_of_prompts, method):
    if q.ndim == 3:
        q, k, v = (one.unflatten(-1, (heads, -1)).transpose(1, 2) for one in (q, k, v))
    logits, v = q.double() @ k.double().mT / q.shape[-1] ** 0.5, v.double()
    if mask is not None:
        logits += mask[:, None]
    for prompt, weights in enumerate(weights_of_prompts):
        for key, weight in weights.items():
            if method == "bias" and weight > 1:
                logits[prompt, :, :, key] += 2 * (weight - 1)
            else:
                v[prompt, :, key] *= weight
    return (logits.softmax(-1) @ v).transpose(1, 2).flatten(2).float()


def reference(name, model, positive, negative, weights, method="values", **more):
    """Sample plain conditionings. `weights` has {key: weight} for the positive prompt, and for the negative."""
    net, inside = model.model.diffusion_model, []

    def override(attention, q, k, v, heads, mask=None, **options):
        if not inside or k.shape[-2] == _WAN_PICTURE_KEYS:
            return attention(q, k, v, heads, mask, **options)
        prompts = options["transformer_options"]["cond_or_uncond"]
        return _dense(q, k, v, heads, mask, [weights[one] for one in prompts for _ in q[:: len(prompts)]], method)

    model = model.clone()
    model.model_options["transformer_options"]["optimized_attention_override"] = override
    with ExitStack() as hooks:
        for path, module in net.named_modules():
            if re.fullmatch(_TEXT_ATTENTION[type(net).__name__], path):
                hooks.enter_context(module.register_forward_pre_hook(lambda *_: inside.append(True)))
                hooks.enter_context(module.register_forward_hook(lambda *_: inside.clear()))
        return sample(name, model, positive, negative, **more)
