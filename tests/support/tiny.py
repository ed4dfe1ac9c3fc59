"""Tiny seeded models, built and saved by transformers, which is also the oracle."""

from functools import cache

import torch
import transformers as hf

_CLIP = {
    "vocab_size": 49408,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 1,
    "projection_dim": 64,
}
_T5 = {"vocab_size": 300, "d_model": 256, "d_ff": 512, "d_kv": 64, "num_heads": 4, "num_layers": 3}
_GATED = {**_T5, "feed_forward_proj": "gated-gelu"}
_LLM = {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "pad_token_id": 0}
_LLAMA = {**_LLM, "intermediate_size": 96, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
_VISION |= {"image_size": 8, "patch_size": 4}


def _clip(**more):
    return hf.CLIPTextConfig(**{**_CLIP, "num_hidden_layers": 3, **more})


def _qwen_vl():
    text = {**_LLAMA, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    return hf.Qwen2_5_VLForConditionalGeneration(hf.Qwen2_5_VLConfig(text_config=text, vision_config=vision))


def _llava():
    parts = {"text_config": hf.LlamaConfig(**_LLAMA), "vision_config": hf.CLIPVisionConfig(**_VISION)}
    return hf.LlavaForConditionalGeneration(hf.LlavaConfig(**parts, image_token_index=299))


MODELS = {
    "clip": lambda: hf.CLIPTextModelWithProjection(_clip()),
    "clip_gelu": lambda: hf.CLIPTextModelWithProjection(_clip(hidden_act="gelu", num_attention_heads=4)),
    "clip_no_prefix": lambda: hf.CLIPTextModel(_clip()),
    "clip_long": lambda: hf.CLIPTextModelWithProjection(_clip(max_position_embeddings=248)),
    "clip_full": lambda: hf.CLIPModel(hf.CLIPConfig(text_config=_clip().to_dict(), vision_config=_VISION)),
    "t5_v10": lambda: hf.T5EncoderModel(hf.T5Config(**_T5)),
    "t5": lambda: hf.T5EncoderModel(hf.T5Config(**_GATED)),
    "t5_with_decoder": lambda: hf.T5ForConditionalGeneration(hf.T5Config(**_GATED, relative_attention_max_distance=16)),
    "mt5": lambda: hf.MT5EncoderModel(hf.MT5Config(**_GATED)),
    "umt5": lambda: hf.UMT5EncoderModel(hf.UMT5Config(**_GATED)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**_LLAMA)),
    "llama31": lambda: hf.LlamaModel(
        hf.LlamaConfig(**_LLAMA, rope_parameters={**_ROPE, "original_max_position_embeddings": 64})
    ),
    "llava": _llava,
    "qwen2": lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**_LLAMA)),
    "qwen2_vl": _qwen_vl,
    "qwen3": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**_LLAMA, head_dim=32)),
    "falcon_7b": lambda: hf.FalconForCausalLM(hf.FalconConfig(**_LLM)),
    "falcon_40b": lambda: hf.FalconForCausalLM(hf.FalconConfig(**_LLM, new_decoder_architecture=True, num_kv_heads=2)),
}


def randomise(model, seed=0):
    """transformers starts biases at 0 and norms at 1, which would hide their being mixed up."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim < 2:
            parameter.data = values / 5 + (not name.endswith("bias"))
        else:
            table = any(word in name for word in ("embed", "shared", "bias"))
            parameter.data = values * (1 if table else parameter.shape[-1] ** -0.5 / (8 if ".q." in name else 1))
    return model.eval().requires_grad_(False)


def text_model(model):
    for name in ("text_model", "language_model", "model", "transformer"):
        if hasattr(model, name):
            return text_model(getattr(model, name))
    return model.encoder if "T5" in type(model).__name__ else model


def reference(model, ids, mask=None, layer=None):
    with torch.no_grad():
        out = text_model(model)(input_ids=ids, attention_mask=mask, output_hidden_states=True)
    return out.last_hidden_state if layer is None else out.hidden_states[layer]


class Tiny:
    def __init__(self, base):
        self.base, self.model = base, cache(lambda name: randomise(MODELS[name]()))

    def folder(self, name):
        if not (self.base / name).exists():
            self.model(name).save_pretrained(self.base / name)
        return self.base / name

    def state(self, name):
        return {key: tensor.clone() for key, tensor in self.model(name).state_dict().items()}
