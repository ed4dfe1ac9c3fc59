"""A process in ComfyUI's own Python that runs test functions for pytest. Requests and answers are pickles."""

import faulthandler
import gc
import importlib
import os
import pickle
import subprocess
import sys
import sysconfig
import tempfile
import traceback
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent


class Inside:
    def __init__(self, comfy, base, python=None):
        import comfy_host

        self.log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        command = [python or comfy_host.python_of(comfy), __file__, comfy, base, sysconfig.get_path("purelib")]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.log, cwd=base
        )

    def call(self, module, name, arguments):
        """None, or the traceback of the failure."""
        try:
            pickle.dump((module, name, arguments, os.environ["TRIPTYCH_CACHE_DIR"]), self.process.stdin)
            self.process.stdin.flush()
            return pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            status = self.process.wait()
            self.log.seek(0)
            return f"ComfyUI's process ended with status {status}:\n{self.log.read().decode(errors='replace')[-4000:]}"

    def close(self):
        self.process.kill()
        self.process.communicate()
        self.log.close()


def serve(comfy, base, borrowed):
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    faulthandler.enable()
    os.environ.pop("PYTEST_CURRENT_TEST", None)  # prompt-control loads no nodes when it sees this
    sys.path[:1] = map(str, (TESTS, TESTS / "host", *(TESTS / "host").glob("[a-z]*/"), TESTS.parent / "testbed"))
    import comfy_host

    comfy_host.boot(comfy, base, "--cpu")
    extras = "sd3 cond hooks model_merging clip_sdxl flux hidream hunyuan attention_multiply lora_extract"
    comfy_host.add_nodes(*(f"nodes_{name}" for name in extras.split()))
    sys.path.append(borrowed)  # last, for pytest and whatever else this ComfyUI lacks
    comfy_host.import_pack()
    import torch
    from comfy.model_management import unload_all_models

    from support.processors import quickest_at
    from support.stock import share_tokenizers
    from triptych.engine.cache import CACHE

    share_tokenizers(comfy)
    gc.freeze()  # every full collection would otherwise walk through all of torch and ComfyUI
    while True:
        module, name, arguments, os.environ["TRIPTYCH_CACHE_DIR"] = pickle.load(sys.stdin.buffer)
        CACHE.forget()
        try:
            with quickest_at():
                getattr(importlib.import_module(module), name)(**arguments)
            failure = None
        except BaseException:
            failure = traceback.format_exc()
        with torch.inference_mode():  # so that no test finds the shared CLIPs loaded or patched
            unload_all_models()
        if sys.platform == "win32":  # stock's discarded tensors map their files, which the next test may write again
            gc.collect()
        pickle.dump(failure, answers)
        answers.flush()


if __name__ == "__main__":
    serve(*sys.argv[1:])
