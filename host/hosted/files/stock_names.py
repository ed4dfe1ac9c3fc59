"""A language model under the names that stock knows it by. Under others, stock fails or builds another model."""

from collections.abc import Collection, Mapping

import torch

from ....errors import FinalError, TriptychError
from ....weights.bundle import Bundle
from ....weights.quant.derived import Derived
from ....weights.sources import read_json
from ....weights.weight import Weight

# Where transformers 4 and 5, diffusers and stripping tools keep the decoder.
_ROOTS = ("model.language_model.", "language_model.model.", "model.", "language_model.", "")
_NESTED = "model.language_model."
_QWEN_TOWERS = ("model.visual.", "visual.")
_GEMMA_TOWERS = {
    "vision_tower.vision_model.": "vision_model.",
    "model.vision_tower.vision_model.": "vision_model.",
    "model.vision_tower.": "vision_model.",
    "model.multi_modal_projector.": "multi_modal_projector.",
    "model.audio_tower.": "audio_model.",
    "model.vision_embedder.": "vision_model.",
    "model.embed_vision.multimodal_embedder.": "multi_modal_projector.",
    "model.embed_vision.embedding_projection.": "multi_modal_projector.embedding_projection.",
    "model.embed_vision.": "vision_model.",
    "model.embed_audio.": "audio_projector.",
}
_KLEIN_TYPES = ("flux", "flux2")  # for these stock reads Qwen3-VL with Qwen3's class, and under its names
_QWEN3VL_TYPES = ("krea2", "mage", "boogu", "joyimage")  # for these a Qwen3 is of no use
_QWEN3VL_4B_WIDTH = 2560
_LAST_OF_32B = "layers.49.self_attn.q_proj.weight"  # stock knows it by this; no smaller Qwen3 has so many blocks


def _root(keys: Collection[str]) -> str | None:
    return next((root for root in _ROOTS if f"{root}layers.0.input_layernorm.weight" in keys), None)


def _is_qwen3(keys: Collection[str], root: str) -> bool:
    block = f"{root}layers.0."
    return f"{block}self_attn.q_norm.weight" in keys and f"{block}post_feedforward_layernorm.weight" not in keys


def renaming(keys: Collection[str], kind: str, label: str) -> dict[str, str]:
    """Map each prefix of keys that stock knows by another name to that name. The first that fits counts."""
    if (root := _root(keys)) is None:
        return {}
    block, wanted, tower = f"{root}layers.0.", "model.", "visual."
    if f"{block}self_attn.sinks" in keys:
        if f"{block}mlp.experts.gate_up_proj.weight" not in keys:
            raise FinalError(
                f"Download gpt_oss_20b_nvfp4.safetensors instead. {label} is GPT-OSS in its maker's form, which "
                "ComfyUI cannot read."
            )
        wanted = ""
    elif f"{block}linear_attn.A_log" in keys:
        wanted, tower = _NESTED, "model.visual."
    elif _is_qwen3(keys, root) and root + _LAST_OF_32B not in keys:
        wanted, tower = _NESTED if root == _NESTED and kind not in _KLEIN_TYPES else "model.", "model.visual."
    others = _GEMMA_TOWERS if f"{block}post_feedforward_layernorm.weight" in keys else {}
    if root == "":
        decoder = {start: wanted + start for start in ("layers.", "embed_tokens", "norm.", "per_layer_")}
    else:
        decoder = {root: wanted}
    return {**others, **dict.fromkeys(_QWEN_TOWERS, tower), "language_model.lm_head.": "lm_head.", **decoder}


def stocks_name(key: str, starts: Mapping[str, str]) -> str:
    start = next((start for start in starts if key.startswith(start)), None)
    return key if start is None else starts[start] + key.removeprefix(start)


def stand_in(like: Weight, *shape: int) -> Weight:
    """Return a tensor of NaN, for a key by which stock tells models apart and whose values it never uses."""
    return Weight(Derived.of([like.format], shape, lambda _: torch.full(shape, torch.nan)))


def qwen3vl_marks(weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Return stand-ins for the two tensors of a tower by whose shapes stock tells Qwen3-VL from Qwen3."""
    try:
        from comfy.text_encoders.qwen3vl import QWEN3VL_VISION
    except ImportError:  # this ComfyUI has no such model
        return {}
    root = _root(weights)
    norm, is_32b = weights[f"{root}layers.0.input_layernorm.weight"], f"{root}{_LAST_OF_32B}" in weights
    size = "32b" if is_32b else "4b" if norm.row_length == _QWEN3VL_4B_WIDTH else "8b"
    merged, tower = 4 * QWEN3VL_VISION[f"qwen3vl_{size}"]["hidden_size"], "visual." if is_32b else "model.visual."
    return {
        f"{tower}deepstack_merger_list.0.norm.weight": stand_in(norm, merged),
        f"{tower}merger.linear_fc2.weight": stand_in(norm, norm.row_length, merged),
    }


def _states_qwen3vl(bundle: Bundle, width: int) -> bool:
    try:
        config = read_json(bundle.path.with_name("config.json"))
    except TriptychError:
        return False
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    return str(config.get("model_type")).startswith("qwen3_vl") and text.get("hidden_size") == width


def is_qwen3vl_without_tower(bundle: Bundle, prefix: str, kind: str) -> bool:
    """Tell Qwen3-VL's decoder from Qwen3 by its depth, Hugging Face's names, or a config.json."""
    keys = {key.removeprefix(prefix) for key in bundle.tensors if key.startswith(prefix)}
    root = _root(keys)
    if root is None or not _is_qwen3(keys, root) or any(key.startswith(_QWEN_TOWERS) for key in keys):
        return False
    if "language_model" in root or root + _LAST_OF_32B in keys:
        return True
    width = bundle.tensors[f"{prefix}{root}layers.0.input_layernorm.weight"].shape[-1]
    return kind in _QWEN3VL_TYPES and _states_qwen3vl(bundle, width)
