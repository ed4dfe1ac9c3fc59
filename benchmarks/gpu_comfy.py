"""From a prompt edit to the end of the first sampler step, in a real ComfyUI server with default memory settings."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from functools import partial
from math import prod

import torch

import _testbed  # noqa: F401
import comfy_host

STAND_IN = "stand_in.safetensors"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_OWN_LOADERS = {"clip_l": "TriptychLoadClipL", "clip_g": "TriptychLoadClipG", "t5xxl": "TriptychLoadT5XXL"}


def _stand_in_shapes(depth):
    """SD3's transformer, whose width is 64 times its depth."""
    width = 64 * depth
    layers = {
        "x_embedder.proj": (width, 16, 2, 2),
        "t_embedder.mlp.0": (width, 256),
        "t_embedder.mlp.2": (width, width),
        "y_embedder.mlp.0": (width, 2048),
        "y_embedder.mlp.2": (width, width),
        "context_embedder": (width, 4096),
        "final_layer.linear": (64, width),
        "final_layer.adaLN_modulation.1": (2 * width, width),
    }
    whole = {
        "attn.qkv": (3, 1),
        "attn.proj": (1, 1),
        "mlp.fc1": (4, 1),
        "mlp.fc2": (1, 4),
        "adaLN_modulation.1": (6, 1),
    }
    last_of_the_text = {"attn.qkv": (3, 1), "adaLN_modulation.1": (2, 1)}
    for n in range(depth):
        for side, parts in (("x_block", whole), ("context_block", last_of_the_text if n == depth - 1 else whole)):
            layers |= {f"joint_blocks.{n}.{side}.{name}": (o * width, i * width) for name, (o, i) in parts.items()}
    shapes = {"pos_embed": (1, 64 * 64, width)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def write_stand_in(path, depth):
    """A diffusion model of random fp16 weights that ComfyUI loads and samples like a real one."""
    from triptych.weights.containers import safetensors_file
    from triptych.weights.containers.contents import PendingTensor

    pool = torch.randn(1_048_573, generator=torch.Generator().manual_seed(0)) * (64 * depth) ** -0.5
    data = pool.half().numpy().tobytes()

    def pieces(size):
        return (data[: size - done] for done in range(0, size, len(data)))

    sizes = {name: (shape, 2 * prod(shape)) for name, shape in _stand_in_shapes(depth).items()}
    tensors = [PendingTensor(name, "F16", shape, size, partial(pieces, size)) for name, (shape, size) in sizes.items()]
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors_file.write(path, tensors, {})


def _loaders(who, parts):
    """The nodes that end in one called `clip`. `parts` are SD3's three encoders, or CLIP-L alone."""
    files = [f"{part}.safetensors" for part in parts]
    if who == "one loader each":
        options = {"device": "auto", "precision": "auto"}
        nodes = {part: (_OWN_LOADERS[part], {"name": f"{part}.safetensors", **options}) for part in parts}
        return nodes | {"clip": ("TriptychSD3", {part: [part, 0] for part in parts})}
    if who.startswith("Load CLIP"):
        weights = "streamed" if who.endswith("streamed") else "stock"
        more = {f"clip_name{n}": name for n, name in enumerate(files[1:], 2)}
        return {"clip": ("TriptychLoadCLIP", {"clip_name": files[0], "type": "sd3", "weights": weights, **more})}
    if len(files) == 1:
        return {"clip": ("CLIPLoader", {"clip_name": files[0], "type": "sd3"})}
    return {"clip": ("TripleCLIPLoader", {f"clip_name{n}": name for n, name in enumerate(files, 1)})}


def graph(who, parts, prompt, side):
    sampler = {"seed": 0, "steps": 1, "cfg": 4.5, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    links = {name: [name, 0] for name in ("model", "positive", "negative", "latent_image")}
    nodes = _loaders(who, parts) | {
        "model": ("UNETLoader", {"unet_name": STAND_IN, "weight_dtype": "default"}),
        "positive": ("CLIPTextEncode", {"clip": ["clip", 0], "text": prompt}),
        "negative": ("CLIPTextEncode", {"clip": ["clip", 0], "text": "blurry"}),
        "latent_image": ("EmptySD3LatentImage", {"width": side, "height": side, "batch_size": 1}),
        "sampler": ("KSampler", sampler | links),
        "save": ("SaveLatent", {"samples": ["sampler", 0], "filename_prefix": "step"}),
    }
    return {key: {"class_type": kind, "inputs": inputs} for key, (kind, inputs) in nodes.items()}


class Server:
    def __init__(self, port, process, base, deadline):
        self.url, self.process, self.base, self.deadline = f"http://127.0.0.1:{port}", process, base, deadline

    def log(self):
        return (self.base / "log.txt").read_text(errors="replace")

    def ask(self, path, body=None):
        try:
            with _DIRECT.open(self.url + path, body and json.dumps(body).encode(), timeout=30) as answer:
                return json.load(answer)
        except urllib.error.HTTPError as refusal:
            raise RuntimeError(f"ComfyUI refused {path}: {refusal.read().decode()[:1000]}") from refusal

    def wait_for(self, path):
        while True:
            if self.process.poll() is not None:
                raise RuntimeError(f"ComfyUI ended:\n{self.log()[-1500:]}")
            if time.monotonic() > self.deadline:
                raise TimeoutError("the time limit was reached")
            try:
                if answer := self.ask(path):
                    return answer
            except OSError:  # it is still starting
                pass
            time.sleep(0.1)

    def run(self, nodes):
        """The seconds that the run took by ComfyUI's own clock, and the file of its latent, if it saves one."""
        return self.run_queued([nodes])[0]

    def run_queued(self, graphs):
        """`run` for graphs that are all queued at once."""
        runs = [self.ask("/prompt", {"prompt": nodes})["prompt_id"] for nodes in graphs]
        return [self._result(run) for run in runs]

    def _result(self, run):
        entry = self.wait_for(f"/history/{run}")[run]
        events = dict(entry["status"]["messages"])
        if "execution_success" not in events:
            raise RuntimeError(events.get("execution_error", {}).get("exception_message", "the run did not finish"))
        seconds = (events["execution_success"]["timestamp"] - events["execution_start"]["timestamp"]) / 1000
        saved = entry["outputs"].get("save")
        return seconds, saved and self.base / "output" / saved["latents"][0]["filename"]


@contextmanager
def serving(comfy, base, flags, deadline, page=False, switch=False):
    """With an empty cache. Without the page, ComfyUI's largest packages need not be installed."""
    pack = base / "custom_nodes/triptych"
    if not pack.exists():
        shutil.copytree(comfy_host.ROOT, pack, ignore=shutil.ignore_patterns(".*", "tests", "docs", "shared"))
        for folder in ("user", "page"):
            (base / folder).mkdir(exist_ok=True)
    shutil.rmtree(base / "cache", ignore_errors=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [comfy_host.python_of(comfy), comfy / "main.py", "--disable-api-nodes", *flags]
    command += ["--listen", "127.0.0.1", "--port", str(port), *([] if page else ["--front-end-root", base / "page"])]
    command += ["--base-directory", base, "--user-directory", base / "user"]
    command += ["--database-url", f"sqlite:///{base / f'{port}.db'}"]
    environment = {
        **os.environ,
        "TRIPTYCH_CACHE_DIR": str(base / "cache"),
        "TRIPTYCH_REPLACE_LOADERS": str(int(switch)),
    }
    with open(base / "log.txt", "w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, cwd=base, env=environment)
    try:
        server = Server(port, process, base, deadline)
        server.wait_for("/queue")
        yield server
    finally:
        process.kill()
        process.wait()
