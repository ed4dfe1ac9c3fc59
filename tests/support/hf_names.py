"""A published file's state under Hugging Face's names, and the config.json that goes with a thin one."""

import transformers

_GEMMA4 = {
    "model.": "model.language_model.",
    "vision_model.": "model.vision_tower.",
    "audio_model.": "model.audio_tower.",
    "multi_modal_projector.": "model.embed_vision.",
    "audio_projector.": "model.embed_audio.",
}


def renamed(state, prefixes):
    """The first prefix that fits a key counts. None leaves the tensor out."""
    result = {}
    for key, tensor in state.items():
        old = next((old for old in prefixes if key.startswith(old)), "")
        if (new := prefixes.get(old, "")) is not None:
            result[new + key.removeprefix(old)] = tensor
    return result


def gemma4(state):
    is_unified = "vision_model.patch_dense.weight" in state
    unified = {"vision_model.": "model.vision_embedder."} if is_unified else {}
    return renamed(state, {"tokenizer_json": None} | _GEMMA4 | unified)


def gemma4_config(width, is_unified):
    text, tower = {"hidden_size": width}, {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    if is_unified:
        config = transformers.Gemma4UnifiedConfig(text_config=text, vision_config={"mm_embed_dim": 64}, audio_config={})
        return config.to_dict() | {"architectures": ["Gemma4UnifiedForConditionalGeneration"]}
    config = transformers.Gemma4Config(text_config=text, vision_config=tower, audio_config=tower)
    return config.to_dict() | {"architectures": ["Gemma4ForConditionalGeneration"]}


def qwen35_config(sizes, depth):
    text = {name: value for name, value in sizes.items() if name not in ("vision", "lm_head", "mrope_section")}
    config = transformers.Qwen3_5Config(text_config=text | {"num_hidden_layers": depth}, vision_config=sizes["vision"])
    return config.to_dict() | {"architectures": ["Qwen3_5ForConditionalGeneration"]}
