"""A real ComfyUI server on loopback, in a scratch folder, with random files under the examples' names."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import comfy_host
from support.store import lend

EXAMPLES = sorted((comfy_host.ROOT / "example_workflows").glob("*.json"))
_LINKS = {
    "clip_l.safetensors": "l",
    "ViT-L-14-TEXT-detail-improved-hiT-GmP-TE-only-HF.safetensors": "l_other",
    "clip_g.safetensors": "g",
    "t5xxl_fp16.safetensors": "t5",
    "t5-v1_1-xxl-encoder-Q5_K_M.gguf": "t5_q5",
    "umt5_xxl_fp8_e4m3fn_scaled.safetensors": "umt5",
}
_PLACEHOLDERS = (
    "checkpoints/sd3.5_medium.safetensors",
    "diffusion_models/wan2.1_t2v_1.3B_fp16.safetensors",
    "diffusion_models/z_image_turbo_bf16.safetensors",
    "vae/ae.safetensors",
    "vae/wan_2.1_vae.safetensors",
    "checkpoints/sd3.5_large_fp8_scaled.safetensors",
    "diffusion_models/z_image_turbo_bf16.safetensors",
    "vae/ae.safetensors",
)
_HELPER = """
import importlib, sys
sys.path.append({testbed!r})
import comfy_host, torch

class Node:
    FUNCTION, CATEGORY = "run", "test"
    INPUT_TYPES = classmethod(lambda cls: {{"required": {{}}}})

class ShallowStockCLIP(Node):
    RETURN_TYPES = ("CLIP",)
    def run(self):
        return (comfy_host.stock_clip("sd3", "clip_l.safetensors", "clip_g.safetensors", "t5xxl_fp16.safetensors"),)

class AnyText(Node):
    RETURN_TYPES = ("*",)
    INPUT_TYPES = classmethod(lambda cls: {{"required": {{"text": ("STRING",)}}}})
    def run(self, text):
        return (text,)

class KeptBytes(Node):
    RETURN_TYPES, OUTPUT_NODE = (), True
    IS_CHANGED = classmethod(lambda cls, **_: float("nan"))
    INPUT_TYPES = classmethod(lambda cls: {{"required": {{"rows": ("INT",)}}}})
    def run(self, rows):
        (cache,) = (one.CACHE for name, one in sys.modules.items() if name.endswith("triptych.engine.cache"))
        if rows:
            cache.prefixes.put("rows", torch.ones(rows), rows)
        return {{"ui": {{"kept": [cache._results.size, cache.prefixes.size]}}}}

class PrefetchedBytes(Node):
    RETURN_TYPES, OUTPUT_NODE = (), True
    def run(self):
        (cache,) = (one.CACHE for name, one in sys.modules.items() if name.endswith("triptych.engine.cache"))
        return {{"ui": {{"bytes": [cache._prefetched.size]}}}}

class ThinFiles(Node):  # writes a kind's thin files; ComfyUI builds that kind thin from then on
    RETURN_TYPES, OUTPUT_NODE, contexts = (), True, []
    INPUT_TYPES = classmethod(lambda cls: {{"required": {{"kind": ("STRING",)}}}})
    def run(self, kind):
        import hosted_kinds
        self.contexts.append(hosted_kinds.thin(hosted_kinds.KINDS[kind]))
        return {{"ui": {{"names": self.contexts[-1].__enter__()}}}}

class ThinCheckpoint(Node):  # after ThinFiles of the same kind
    RETURN_TYPES, OUTPUT_NODE = (), True
    INPUT_TYPES = ThinFiles.INPUT_TYPES
    def run(self, kind):
        import thin_checkpoints
        return {{"ui": {{"names": [thin_checkpoints.write(kind)]}}}}

class Gate(Node):  # waits until a file of this name is in the input folder
    RETURN_TYPES, OUTPUT_NODE = (), True
    INPUT_TYPES = classmethod(lambda cls: {{"required": {{"name": ("STRING",)}}, "optional": {{"value": ("*",)}}}})
    def run(self, name, value=None):
        import folder_paths, os, time
        while not os.path.exists(os.path.join(folder_paths.get_input_directory(), name)):
            time.sleep(0.02)
        return ()

class SimulatedGpu(Node):  # from now on; thin files load at once, so queued prompts get all the time that they need
    RETURN_TYPES, OUTPUT_NODE = (), True
    INPUT_TYPES = classmethod(lambda cls: {{"required": {{}}, "optional": {{"is_on": ("BOOLEAN",)}}}})
    def run(self, is_on=True):
        import comfy.model_management as management
        management.text_encoder_device = lambda: torch.device("cpu", 1 if is_on else None)
        (host,) = (name for name in sys.modules if name.endswith("triptych.host"))
        importlib.import_module(host + ".prefetch.queued").TIME_FACTOR = 1e6
        return ()

class SaveValue(Node):
    RETURN_TYPES, OUTPUT_NODE = (), True
    IS_CHANGED = classmethod(lambda cls, **_: float("nan"))
    INPUT_TYPES = classmethod(lambda cls: {{"required": {{"value": ("*",)}}}})
    def run(self, value):
        import folder_paths, os, uuid
        torch.save(value, path := os.path.join(folder_paths.get_output_directory(), uuid.uuid4().hex))
        return {{"ui": {{"path": [path]}}}}

class TinySD3(Node):
    RETURN_TYPES = ("MODEL",)
    def run(self):
        import comfy.ops, comfy.sd
        from comfy.ldm.modules.diffusionmodules.mmdit import MMDiT
        context = {{"target": "torch.nn.Linear", "params": {{"in_features": 4096, "out_features": 128}}}}
        model = MMDiT(None, 2, 16, depth=2, adm_in_channels=2048, context_embedder_config=context, num_patches=64,
                      pos_embed_max_size=8, operations=comfy.ops.disable_weight_init)
        seeded, shapes = torch.Generator().manual_seed(0), model.state_dict()
        state = {{k: torch.randn(v.shape, generator=seeded) * v.shape[-1] ** -0.5 for k, v in shapes.items()}}
        return (comfy.sd.load_diffusion_model_state_dict(state, {{"dtype": torch.float32}}),)

class TinyZImage(Node):
    RETURN_TYPES = ("MODEL",)
    def run(self):
        import tiny_diffusion
        return (tiny_diffusion.random_model(tiny_diffusion.MODELS["z_image"]),)

NODE_CLASS_MAPPINGS = {{kind.__name__: kind for kind in Node.__subclasses__()}}
"""


def _furnish(base, shallow, with_pack):
    from safetensors.torch import load_file, save_file

    for folder in (
        "custom_nodes",
        "user",
        "output",
        *(f"models/{kind}" for kind in ("text_encoders", "checkpoints", "diffusion_models", "vae")),
    ):
        (base / folder).mkdir(parents=True, exist_ok=True)
    for name, key in _LINKS.items():
        lend(shallow.path(key), base / "models/text_encoders" / name)
    for name in _PLACEHOLDERS:
        (base / "models" / name).touch()
    state = {f"text_encoders.clip_l.transformer.{key}": tensor for key, tensor in load_file(shallow.path("l")).items()}
    save_file(state, base / "models/checkpoints/flux1-dev-fp8.safetensors")
    (base / "custom_nodes/helper.py").write_text(_HELPER.format(testbed=str(comfy_host.ROOT / "testbed")), "utf-8")
    if with_pack:
        lend(comfy_host.ROOT, base / "custom_nodes/comfyui-triptych")


class Server:
    def __init__(self, url, base, pid):
        self.url, self.base, self.pid = url, base, pid

    def ask(self, path, body=None, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        request = urllib.request.Request(self.url + path, body and json.dumps(body).encode(), headers)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as answer:
                return json.loads(answer.read() or "null")
        except urllib.error.HTTPError as refusal:
            raise AssertionError(f"{refusal.code} {refusal.read().decode()}") from refusal

    def submit(self, graph):
        answer = self.ask("/prompt", {"prompt": graph})
        assert not answer["node_errors"], answer
        return answer["prompt_id"]

    def wait_for(self, run):
        """Its entry in the history."""
        deadline = time.monotonic() + 120
        while not (history := self.ask(f"/history/{run}")):
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return history[run]

    def queue(self, graph):
        """Validate and run a graph, and return its entry in the history."""
        return self.wait_for(self.submit(graph))

    def run(self, graph):
        entry = self.queue(graph)
        assert entry["status"]["status_str"] == "success", entry["status"]
        return entry["outputs"]


@contextmanager
def serving(comfy, base, shallow, *flags, with_pack=True, packs=(), models=None):
    """`models` is an earlier server's folder, as after a restart."""
    _furnish(base, shallow, with_pack)
    if models is not None:
        shutil.rmtree(base / "models")
        lend(models, base / "models")
    for pack in packs:
        lend(pack, base / "custom_nodes" / pack.name)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [comfy_host.python_of(comfy), comfy / "main.py", "--cpu", "--disable-api-nodes", "--listen", "127.0.0.1"]
    command += ["--port", str(port), "--base-directory", base, "--user-directory", base / "user"]
    command += ["--database-url", f"sqlite:///{base / 'comfy.db'}", *flags]
    if frontend := os.environ.get("TRIPTYCH_FRONTEND"):  # the static folder of another comfyui-frontend-package
        command += ["--front-end-root", frontend]
    with open(base / "log.txt", "w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=base)
    try:
        server, deadline = Server(f"http://127.0.0.1:{port}", base, process.pid), time.monotonic() + 600
        while True:
            assert process.poll() is None and time.monotonic() < deadline, (base / "log.txt").read_text("latin-1")
            try:
                server.ask("/queue")
                break
            except OSError:
                time.sleep(0.2)
        yield server
    finally:
        process.kill()
        process.wait()


def as_graph(example, server):
    """What the page would send for a saved workflow."""
    workflow = json.loads(example.read_text("utf-8"))
    links, graph = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}, {}
    for node in workflow["nodes"]:
        declared = server.ask(f"/object_info/{node['type']}")[node["type"]]["input"]
        values, inputs = iter(node.get("widgets_values", ())), {}
        for name, (kind, *options) in {**declared["required"], **declared.get("optional", {})}.items():
            if isinstance(kind, list) or kind in ("INT", "FLOAT", "STRING", "BOOLEAN", "COMBO"):
                inputs[name] = next(values)
                if options and options[0].get("control_after_generate"):
                    next(values)
        inputs |= {entry["name"]: links[entry["link"]] for entry in node["inputs"] if entry.get("link") is not None}
        graph[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return graph


def encoder_part(graph):
    """The text side of a graph, with an output behind each encode node."""
    part = {key: node for key, node in graph.items() if node["class_type"].startswith(("Triptych", "CLIPTextEncode"))}
    for key in [key for key, node in part.items() if node["class_type"] == "TriptychSplitCLIP"]:
        part[key] = {**part[key], "inputs": {"clip": ["stock", 0]}}  # its checkpoint is only a placeholder
        part["stock"] = {"class_type": "ShallowStockCLIP", "inputs": {}}
    encodes = [key for key, node in part.items() if node["class_type"].endswith("Encode")]
    return part | {f"show {key}": {"class_type": "PreviewAny", "inputs": {"source": [key, 0]}} for key in encodes}
