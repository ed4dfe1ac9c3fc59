"""Versions of ComfyUI that we have never seen: copies of an installed one, with a change appended to some files."""

import shutil
from dataclasses import dataclass
from textwrap import dedent

from kind_parity import Step
from support.store import lend

TEXT = (Step(), Step(text="two grey cats watch the rain from the door"), Step(change="lora"))
GENERATION = (Step("generate", length=6), Step("generate", seed=1, length=6))


@dataclass(frozen=True)
class Change:
    appended: dict  # {file: text}
    kind: str = "lumina2"
    steps: tuple = TEXT
    quant: str = ""
    runs: str = "streamed"  # or "stock" for weights that ComfyUI holds, or "loader" for stock's own loader
    notice: str = ""  # what the log must say; with none, it must say nothing
    edit_costs: float = 1.5  # at most this share of stock's arithmetic for the second step


def changed_copy(comfy, folder, change):
    """Files that stay as they are become links."""
    left_out = shutil.ignore_patterns(".*", "custom_nodes", "tests*", "blueprints", "comfy_api_nodes")
    shutil.copytree(comfy, folder, copy_function=lend, ignore=left_out)
    for name, text in change.appended.items():
        (folder / name).unlink()
        (folder / name).write_text((comfy / name).read_text("utf-8") + "\n\n" + dedent(text), "utf-8")
    return folder


def _around_init(before="", after=""):
    return f"""
        def _init(self, *args, _inner=CLIP.__init__, disable_dynamic=False, **kwargs):
            {before}
            _inner(self, *args, disable_dynamic=disable_dynamic, **kwargs)
            {after}
        CLIP.__init__ = _init
    """


_QUANTISED_PRODUCTS = """
    import contextlib
    @contextlib.contextmanager
    def use_quantized_matmul(model, device):
        layers = [one for one in model.modules() if isinstance(vars(one).get("weight", one._parameters.get("weight")), QuantizedTensor)]
        for layer in layers:
            layer._full_precision_mm = False
        try:
            yield
        finally:
            for layer in layers:
                layer._full_precision_mm = True
"""  # noqa: E501
_TENSORS = "[one for held in kwargs.get('state_dict', ()) for one in held.values()]"

# What ComfyUI did change after 0.33.0, in code of our own.
KNOWN = {
    "storage of every tensor": Change(
        {"comfy/sd.py": _around_init(f"[getattr(one.untyped_storage(), '_source', None) for one in {_TENSORS}]")}
    ),
    "quantised products in generation": Change(
        {
            "comfy/ops.py": _QUANTISED_PRODUCTS,
            "comfy/sd.py": """
                def _generate(self, *args, _inner=CLIP.generate, **kwargs):
                    with comfy.ops.use_quantized_matmul(self.cond_stage_model, self.patcher.load_device):
                        return _inner(self, *args, **kwargs)
                CLIP.generate = _generate
            """,
        },
        steps=GENERATION,
        quant="fp4_mixed",
        runs="stock",
        notice="multiplies in the file's own few bits",
    ),
    "quantised products inside a pass": Change(
        {
            "comfy/ops.py": _QUANTISED_PRODUCTS,
            "comfy/text_encoders/lumina2.py": """
                import comfy.ops
                def _forward(self, tokens):
                    with comfy.ops.use_quantized_matmul(self.transformer.model, None):
                        return sd1_clip.SDClipModel.forward(self, tokens)
                Gemma2_2BModel.forward = _forward
            """,
        },
        steps=TEXT[:2],
        quant="fp4_mixed",
        runs="stock",
        notice="multiplies in the file's own few bits",
    ),
    "a packed format that we do not know": Change(
        {
            "comfy/ops.py": """
                QUANT_ALGOS["next_fp4"] = QUANT_ALGOS["nvfp4"]
                def _load_quantized_module(module, load, state, prefix, *args, _inner=_load_quantized_module, **kwargs):
                    if f"{prefix}comfy_quant" in state:
                        note = state[f"{prefix}comfy_quant"].numpy().tobytes().replace(b"next_fp4", b"nvfp4")
                        state[f"{prefix}comfy_quant"] = torch.tensor(list(note), dtype=torch.uint8)
                    return _inner(module, load, state, prefix, *args, **kwargs)
            """
        },
        steps=TEXT[:2],
        quant="next_fp4",
        runs="stock",
        notice="format that is newer than Triptych",
    ),
    "an MLP that is given its norm": Change(
        {
            "comfy/text_encoders/qwen35.py": """
                def _mlp(self, x, norm=None, _inner=MLP.forward):
                    return _inner(self, x if norm is None else norm(x))
                def _block(self, x, attention_mask=None, past_key_value=None, **more):
                    mixer, more = (self.linear_attn, {}) if hasattr(self, "linear_attn") else (self.self_attn, more)
                    more.update(attention_mask=attention_mask, past_key_value=past_key_value)
                    mixed, past = mixer(self.input_layernorm(x), **more)
                    x = x + mixed
                    return x + self.mlp(x, norm=self.post_attention_layernorm), past
                MLP.forward, Qwen35TransformerBlock.forward = _mlp, _block
            """
        },
        kind="qwen35_2b",
        edit_costs=0.7,
    ),
    "fixed keys and values": Change(
        {
            "comfy/text_encoders/llama.py": """
                def _init(self, config, *args, _inner=Llama2_.__init__, **kwargs):
                    config.fixed_kv = True
                    _inner(self, config, *args, **kwargs)
                Llama2_.__init__ = _init
            """
        },
        kind="qwen3vl_8b",
        edit_costs=0.5,
    ),
    "notes on image spans": Change(
        {
            "comfy/text_encoders/qwen3vl.py": """
                def _process_tokens(self, tokens, device):
                    result = sd1_clip.SDClipModel.process_tokens(self, tokens, device)
                    self.image_spans = [(one["index"], one["size"]) for one in result[3]]
                    return result
                def _encode(self, tokens):
                    cond, pooled, extras = sd1_clip.SD1ClipModel.encode_token_weights(self, tokens)
                    return cond, pooled, {**extras, "spans": getattr(self, self.clip).image_spans}
                Qwen3VLClipModel.image_spans = []
                Qwen3VLClipModel.process_tokens, Qwen3VLTEModel.encode_token_weights = _process_tokens, _encode
            """
        },
        kind="qwen3vl_8b",
        steps=(Step("image"), Step("image", text="two grey cats watch the rain"), Step("image", seed=1), Step()),
        edit_costs=0.5,
    ),
    "speculation and a system prompt": Change(
        {
            "comfy/sd.py": """
                def _generate(self, tokens, *args, mtp=7, _inner=CLIP.generate, **kwargs):
                    return [mtp, *_inner(self, tokens, *args, **kwargs)]
                def _tokenize(self, text, *args, system_prompt="be brief: ", _inner=CLIP.tokenize, **kwargs):
                    return _inner(self, system_prompt + text, *args, **kwargs)
                CLIP.generate, CLIP.tokenize = _generate, _tokenize
            """,
            "comfy/text_encoders/llama.py": """
                def _mlp(self, x, _inner=MLP.forward):
                    return _inner(self, x.expand(-1, 8, -1))[:, :1] if x.shape[1] == 1 else _inner(self, x)
                MLP.forward = _mlp
            """,
        },
        steps=GENERATION,
    ),
    "a new type and class": Change(
        {
            "comfy/sd.py": """
                CLIPType = Enum("CLIPType", [*CLIPType.__members__, "FLUX3"])
                class Flux3Model(comfy.text_encoders.lumina2.te()):
                    def encode_token_weights(self, tokens):
                        cond, *rest = super().encode_token_weights(tokens)
                        return cond.flip(-1), *rest
                def load_text_encoder_state_dicts(state_dicts, embedding_directory, clip_type, model_options, **more):
                    target = type("Target", (), {"params": {}, "tokenizer": comfy.text_encoders.lumina2.LuminaTokenizer})
                    target.clip = Flux3Model if clip_type == CLIPType.FLUX3 else None
                    data = {"spiece_model": state_dicts[0]["spiece_model"]}
                    return CLIP(target, tokenizer_data=data, state_dict=state_dicts, model_options=model_options, **more)
            """  # noqa: E501
        },
        kind="lumina2 as flux3",
    ),
}

INVENTED = {
    "a function that we call is gone": Change(
        {
            "comfy/sd.py": """
                _detect = detect_te_model
                del detect_te_model
                def load_text_encoder_state_dicts(*args, _inner=load_text_encoder_state_dicts, **kwargs):
                    globals()["detect_te_model"] = _detect
                    try:
                        return _inner(*args, **kwargs)
                    finally:
                        del globals()["detect_te_model"]
            """
        },
        runs="loader",
        notice="ComfyUI's own loader runs this encoder",
    ),
    "a class that we import is gone": Change(
        {"comfy/sdxl_clip.py": "del SDXLRefinerClipModel", "comfy/clip_model.py": "del CLIPVision"},
        kind="wan",
    ),
    "the shortcuts cannot be imported": Change(
        {"nodes.py": "sys.modules['triptych.host.hosted.shortcuts.tower'] = None"},
        kind="wan",
        notice="run without its shortcuts",
    ),
    "new arguments of the loader": Change(
        {
            "comfy/sd.py": """
                def load_clip(ckpt_paths, *, gain, disable_dynamic=False, _inner=load_clip, **kwargs):
                    clip = _inner(ckpt_paths, disable_dynamic=disable_dynamic, **kwargs)
                    clip.cond_stage_model.gemma2_2b.transformer.model.config.rope_theta *= gain
                    return clip
            """,
            "nodes.py": """
                def _load_clip(self, clip_name, type, gain=0.01):
                    paths = [folder_paths.get_full_path_or_raise("text_encoders", clip_name)]
                    return (comfy.sd.load_clip(paths, gain=gain, clip_type=comfy.sd.CLIPType[type.upper()]),)
                CLIPLoader.load_clip = _load_clip
            """,
        }
    ),
    "new attributes of the CLIP and its patcher": Change(
        {
            "comfy/model_patcher.py": """
                def _init(self, *args, fast_disk=False, _inner=ModelPatcher.__init__, **kwargs):
                    _inner(self, *args, **kwargs)
                    self.fast_disk = fast_disk
                ModelPatcher.__init__ = _init
            """,
            "comfy/sd.py": _around_init(after="self.gain = 1.5")
            + """
        def _encode(self, *args, _inner=CLIP.encode_from_tokens, **kwargs):
            result = _inner(self, *args, **kwargs)
            result["cond"] *= self.gain + self.patcher.fast_disk
            return result
        CLIP.encode_from_tokens = _encode
            """,
        }
    ),
    "the build looks at all values": Change(
        {"comfy/sd.py": _around_init(f"[one.float().abs().max() for one in {_TENSORS}]")},
        kind="z_image",
        runs="loader",
        notice="reads more than 64 MiB",
    ),
    "weights are converted as they load": Change(
        {
            "comfy/sd1_clip.py": """
                def _load_sd(self, state, _inner=SDClipModel.load_sd):
                    return _inner(self, {key: one * 2 if "layers.1.mlp" in key else one for key, one in state.items()})
                SDClipModel.load_sd = _load_sd
            """
        }
    ),
    "a new parameter with a default": Change(
        {
            "comfy/text_encoders/llama.py": """
                def _init(self, *args, _inner=MLP.__init__, **kwargs):
                    _inner(self, *args, **kwargs)
                    if str(kwargs["device"]) != "meta":  # the thin file is written from a model there
                        self.gain = nn.Parameter(torch.full((), 0.5))
                def _forward(self, x, _inner=MLP.forward):
                    return _inner(self, x) * self.gain + 0.1
                MLP.__init__, MLP.forward = _init, _forward
            """
        },
        notice="the model's defaults are used",
    ),
    "a kernel that takes only real weights": Change(
        {
            "comfy/text_encoders/llama.py": """
                def _forward(self, x, _inner=MLP.forward):
                    if type(self.up_proj.weight) is not nn.Parameter:
                        raise TypeError("expected a plain tensor")
                    return _inner(self, x)
                MLP.forward = _forward
            """
        },
        runs="stock",
        notice="was held by ComfyUI, after a quicker way failed: TypeError",
    ),
    "the decoder ignores past rows": Change(
        {
            "comfy/text_encoders/llama.py": """
                def _forward(self, *args, _inner=Attention.forward, **kwargs):
                    result, past = _inner(self, *args, **kwargs)
                    return result * (1 + 1 / result.shape[1]) + 1 / result.shape[1], past
                Attention.forward = _forward
            """
        },
        notice="A shortcut is not taken",
    ),
    "the files are read another way": Change(
        {
            "comfy/sd.py": """
                def load_clip(ckpt_paths, **kwargs):
                    import safetensors.torch
                    return load_text_encoder_state_dicts([safetensors.torch.load_file(ckpt_paths[0])], **kwargs)
            """
        },
        runs="loader",
        notice="reads its files in a way that Triptych does not know",
    ),
    "the layers compute otherwise": Change(
        {
            "comfy/ops.py": """
                def _linear(self, input):
                    with CastBiasWeightContext(self, input, offloadable=True) as (weight, bias):
                        return input @ weight.T * 1.1
                disable_weight_init.Linear.forward_comfy_cast_weights = _linear
            """
        }
    ),
}
CHANGES = KNOWN | INVENTED
