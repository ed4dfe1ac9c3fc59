"""Drive an installed ComfyUI from inside its own Python, with no server. The host tests use this too."""

import asyncio
import importlib
import importlib.util
import itertools
import json
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
_runs = itertools.count()
# Stock's name for each target's loader type, where it differs or matters.
_TYPES = {
    "sd15": "stable_diffusion",
    "sdxl": "stable_diffusion",
    "sdxl_refiner": "stable_diffusion",
    "z_image": "lumina2",
    "flux2_klein": "flux2",
    "anima": "stable_diffusion",
}


def installations():
    """COMFYUI_PATH, or every folder under ~/comfy."""
    chosen = os.environ.get("COMFYUI_PATH")
    folders = map(Path, chosen.split(os.pathsep)) if chosen else sorted(Path.home().glob("comfy/*"))
    return [folder for folder in folders if (folder / "main.py").is_file()]


def version(comfy):
    return (Path(comfy) / "comfyui_version.py").read_text().split('"')[-2]


def python_of(comfy):
    """The installation's own Python for this system. If it has none, COMFYUI_PYTHON or else this Python."""
    program = "Scripts/python.exe" if os.name == "nt" else "bin/python"
    places = (comfy / ".venv" / program, comfy / "venv" / program, comfy.parent / "python_embeded/python.exe")
    return next((str(place) for place in places if place.exists()), os.environ.get("COMFYUI_PYTHON", sys.executable))


def import_pack():
    """As `triptych`, without its folder on sys.path."""
    spec = importlib.util.spec_from_file_location("triptych", ROOT / "__init__.py")
    sys.modules["triptych"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["triptych"])
    return sys.modules["triptych"]


def boot(comfy, base, *flags):
    sys.path.insert(0, str(comfy))
    sys.argv = ["main.py", "--base-directory", str(base), *flags]
    importlib.import_module("comfy.options").enable_args_parsing()
    importlib.import_module("utils.install_util")  # before nodes.py puts comfy/utils.py first on the path
    importlib.import_module("nodes")


def boot_on_gpu(comfy, base):
    """Run ComfyUI's main.py up to its server, which turns dynamic VRAM on. Call it before torch is imported."""
    sys.path.insert(0, str(comfy))
    sys.argv = ["main.py", "--base-directory", str(base), "--disable-api-nodes", "--verbose", "WARNING"]
    importlib.import_module("main")


def add_nodes(*paths):
    """Node files of ComfyUI, by name, or packs, by path."""
    import nodes

    for path in paths:
        home = "comfy_extras" if isinstance(path, str) else "custom_nodes"
        path = Path(nodes.__file__).parent / home / f"{path}.py" if isinstance(path, str) else path
        if not asyncio.run(nodes.load_custom_node(str(path), module_parent=home)):
            raise ImportError(f"ComfyUI could not load {path}")


def _texts(inputs):
    return {name: value for name, value in inputs.items() if isinstance(value, str)}


def run(node, **inputs):
    """A node's outputs. As in a server, ComfyUI's executor says meanwhile which node it is running."""
    return run_in({"1": {"class_type": node, "inputs": _texts(inputs)}}, "1", inputs)


def run_in(whole_graph, node_id, inputs=None):
    """The outputs of this one node of a graph, by default on the inputs that it has there."""
    import nodes
    import torch
    from comfy_execution import graph, progress, utils

    node, inputs = whole_graph[node_id]["class_type"], whole_graph[node_id]["inputs"] if inputs is None else inputs
    kind = sys.modules["triptych"].NODE_CLASS_MAPPINGS[node] if "Triptych" in node else nodes.NODE_CLASS_MAPPINGS[node]
    run_id = f"run {next(_runs)}"
    progress.reset_progress_state(run_id, graph.DynamicPrompt(whole_graph))
    with torch.inference_mode(), utils.CurrentNodeContext(run_id, node_id):
        out = kind.execute(**inputs) if hasattr(kind, "define_schema") else getattr(kind(), kind.FUNCTION)(**inputs)
    return out.get("result", ()) if isinstance(out, dict) else getattr(out, "result", out)


def _shallow_options(state, options):
    """Tell stock the sizes of a reduced file, and add the deep key by which it knows the model."""
    import torch

    def depth(stem):
        return 1 + max(int(key[len(stem) :].split(".")[0]) for key in state if key.startswith(stem))

    if (first := state.get("text_model.encoder.layers.0.mlp.fc1.weight")) is not None:
        sizes = {"num_hidden_layers": depth("text_model.encoder.layers.")}
        if first.shape[0] != 4 * first.shape[1]:
            sizes["intermediate_size"] = first.shape[0]
        # Stock applies this one option to both CLIPs, so it is only for files that are reduced alike.
        if sizes != {"num_hidden_layers": 32 if first.shape[1] == 1280 else 12}:
            assert options.setdefault("model_config", sizes) == sizes
        if first.shape[1] == 1280:
            state.setdefault("text_model.encoder.layers.30.mlp.fc1.weight", torch.zeros(1))
    elif (first := state.get("encoder.block.0.layer.1.DenseReluDense.wi_1.weight")) is not None:
        heads = state["encoder.block.0.layer.0.SelfAttention.q.weight"].shape[0] // 64
        sizes = {"num_layers": depth("encoder.block."), "d_ff": first.shape[0], "num_heads": heads}
        options["t5xxl_model_config"] = options["umt5xxl_model_config"] = sizes
        state.setdefault("encoder.block.23.layer.1.DenseReluDense.wi_1.weight", torch.zeros(()).expand(10240, 4096))
    else:
        stem = "model.layers." if "model.embed_tokens.weight" in state else "model.language_model.layers."
        sizes = {
            "num_hidden_layers": depth(stem),
            "intermediate_size": state[f"{stem}0.mlp.up_proj.weight"].shape[0],
            "num_attention_heads": state[f"{stem}0.self_attn.q_proj.weight"].shape[0] // 128,
            "num_key_value_heads": state[f"{stem}0.self_attn.k_proj.weight"].shape[0] // 128,
        }
        names = ("llama", "qwen25_7b", "qwen3_4b", "qwen3_8b", "qwen3_06b", "qwen3vl_4b")
        options |= {f"{name}_model_config": sizes for name in names}


def stock_clip(target, *names):
    """What stock's loader nodes do, for files of any depth."""
    import comfy.sd
    import comfy.utils
    import folder_paths

    states, options = [], {}
    for name in names:
        path = Path(folder_paths.get_full_path("text_encoders", name))
        state, metadata = comfy.utils.load_torch_file(str(path), safe_load=True, return_metadata=True)
        if hasattr(comfy.utils, "convert_old_quants"):
            state, _ = comfy.utils.convert_old_quants(state, model_prefix="", metadata=metadata)
        _shallow_options(state, options)
        states.append(state)
        if path.with_name("tokenizer.json").exists():
            _lend_llama_vocabulary(path.parent)
    kind = comfy.sd.CLIPType[_TYPES.get(target, target).upper()]
    return comfy.sd.load_text_encoder_state_dicts(states, folder_paths.get_folder_paths("embeddings"), kind, options)


def _lend_llama_vocabulary(folder):
    """Stock's own tokenizer code then reads the same stand-in vocabulary as ours."""
    from comfy.text_encoders import bpe_tokenizer

    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<|begin_of_text|>", "add_bos_token": True}))
    bpe_tokenizer.LlamaTokenizerFast.from_pretrained = lambda *_, **__: bpe_tokenizer.from_tokenizer_json(str(folder))


def our_clip(target, *names, **options):
    encoders = [run("TriptychLoadEncoder", name=name, device="auto", precision="auto")[0] for name in names]
    return run("TriptychCombine", target=target, **{one.architecture.part: one for one in encoders}, **options)[0]
