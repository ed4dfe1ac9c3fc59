"""The server behind the page's tests."""

import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import gguf
from safetensors.torch import load_file

from comfy_queue import node
from support import ggufs
from support.server import serving

GGUF_PACK = Path(os.environ.get("COMFYUI_PACKS", Path.home() / "comfy-packs")) / "ComfyUI-GGUF"
QWEN, JUNK = "thin_qwen_3_4b.safetensors", "junk.safetensors"


def _write_t5_as_gguf(folder):
    state = load_file(folder / "thin_t5xxl.safetensors")
    tensors = {key: tensor.float().numpy() for key, tensor in state.items() if "block.23" not in key}
    tensors |= {key: tensor.numpy() for key, tensor in state.items() if "block.23" in key or "shared" in key}
    for key in [key for key in tensors if ".SelfAttention." in key and "bias" not in key]:
        tensors[key] = gguf.quantize(tensors[key], ggufs.Type.Q8_0), ggufs.Type.Q8_0
    ggufs.write(folder / "t5.gguf", "t5encoder", tensors)


@contextmanager
def furnished(comfy, base, shallow, earlier=None):
    """A server with thin encoders, and with ComfyUI-GGUF if that is there. Its cache is in `server.cache`.

    With an `earlier` one, it has that one's models and cache, as after a restart.
    """
    caches = base / "caches" if earlier is None else earlier.cache.parent
    variables = {"XDG_CACHE_HOME": str(caches), "LOCALAPPDATA": str(caches), "TRIPTYCH_STREAM_WEIGHTS": "0"}
    options = {"packs": [GGUF_PACK] if GGUF_PACK.is_dir() else [], "models": earlier and earlier.base / "models"}
    with ExitStack() as stack:
        with mock.patch.dict(os.environ, variables):
            os.environ.pop("TRIPTYCH_CACHE_DIR", None)
            server = stack.enter_context(serving(comfy, base / "comfy", shallow, **options))
        server.cache = caches / "triptych"
        for kind in ("sdxl", "mochi") if earlier else ("sdxl", "mochi", "z_image"):
            server.run({"1": node("ThinFiles", kind=kind)})
        if earlier is None:
            server.run({"1": node("ThinCheckpoint", kind="sdxl")})
            _write_t5_as_gguf(server.base / "models/text_encoders")
            (server.base / "models/text_encoders" / JUNK).write_text("<html>Not found</html>")
        yield server
