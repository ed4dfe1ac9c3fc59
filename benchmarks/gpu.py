"""The GPU tests and the GPU benchmark, on files of random weights that it writes itself. It needs no network.

python benchmarks/gpu.py [--comfy FOLDER] [--folder SCRATCH] [-o REPORT]
python benchmarks/gpu.py --rehearse      the same steps on the CPU, with small files

Each line is printed when it is known. Whatever does not fit into --minutes is left out, and the report says so.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from pathlib import Path

import torch

import _testbed  # noqa: F401
import comfy_host

GIB = 1 << 30
LIMITS = (8, 16)  # GiB of VRAM
CONTESTANTS = ("stock", "Load CLIP, held by ComfyUI", "Load CLIP, streamed", "one loader each")
ANIMALS = ("fox", "owl", "hare", "lynx")  # the first is the first run, and each other one an edit
QUEUED = ("wolf", "bear", "deer", "otter", "seal", "crow", "swan", "goat")
PROMPT = "a photo of a (red:{weight}) {animal} asleep in fresh snow, soft morning light, shallow depth of field"


class Session:
    def __init__(self, options, folder):
        self.options, self.folder, self.failures = options, folder, 0
        self.deadline = time.monotonic() + options.minutes * 60 - 15  # the rest is for cleaning up
        self.device = torch.device("cpu", 1) if options.rehearse else pick_device("auto")

    def say(self, *lines):
        print(*lines, sep="\n", flush=True)
        if self.options.output:
            with open(self.options.output, "a", encoding="utf-8") as file:
                print(*lines, sep="\n", file=file)

    def row(self, title, work):
        """One row of a table. A failure is counted, and does not stop the other rows."""
        try:
            if time.monotonic() > self.deadline:
                raise TimeoutError("the time limit was reached")
            cells = work() or ["passed"]
        except (gpu_checks.Unavailable, TimeoutError) as reason:
            cells = [f"left out: {reason}"]
        except Exception as error:
            traceback.print_exc()
            self.failures += 1
            cells = [f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:400]}"]
        self.say(f"| {' | '.join([title, *cells])} |")

    def table(self, heading, *columns):
        self.say("", f"## {heading}", "", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|")

    @contextmanager
    def scratch(self):
        with tempfile.TemporaryDirectory(dir=self.folder, ignore_cleanup_errors=True) as folder:
            yield Path(folder)

    @contextmanager
    def vram_limited_to(self, gib):
        """This process holds the rest, as another program would."""
        if self.options.rehearse:
            yield
            return
        if self.device.type != "cuda":
            raise gpu_checks.Unavailable("limiting VRAM needs CUDA or ROCm")
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self.device)
        if total < 0.95 * gib * GIB:
            raise gpu_checks.Unavailable("the GPU is smaller than that")
        ballast = torch.zeros(max(free - gib * GIB, 0), dtype=torch.uint8, device=self.device)
        try:
            yield
        finally:
            del ballast
            torch.cuda.empty_cache()


def run_checks(session):
    session.table("Tests", "Test", "Result")
    for title, check in gpu_checks.CHECKS.items():
        with session.scratch() as folder:
            session.row(title, lambda check=check, folder=folder: check(session.device, folder))


def time_the_engine(session):
    """One pass of 77 tokens, which needs no ComfyUI."""
    sizes = {"depth": 1, "ffn": 256, "vocab": 1024} if session.options.rehearse else {}

    def timed(kind):
        with session.scratch() as folder:
            path = gpu_checks.written(folder, random_files.architecture("T5-XXL", **sizes), kind)
            encoder, cells = triptych.load(path), [f"{path.stat().st_size / GIB:.1f} GiB"]
            for keeps in (False, True):
                times = []
                for _ in range(4):
                    began = time.perf_counter()
                    _, used, notices = gpu_checks.one_pass(encoder, session.device, gpu_checks.Fixed(keeps), (77,))
                    times.append(time.perf_counter() - began)
                    if used != session.device:
                        raise RuntimeError(notices)
                cells.append("does not fit" if keeps and notices else f"{statistics.median(times[1:]):.2f} s")
            encoder.release()
            return cells

    session.table("T5-XXL on 77 tokens, median of three", "Format", "File", "Streamed", "Kept on the GPU")
    for kind in ("F16", "scaled", "nvfp4", "Q5_K"):
        session.row(kind, lambda kind=kind: timed(kind))


def time_in_comfy(session, comfy):
    from safetensors.torch import load_file

    small, base = session.options.rehearse, session.folder / "comfy"
    models = {"clip_l": "CLIP-L"} if small else {"clip_l": "CLIP-L", "clip_g": "CLIP-G", "t5xxl": "T5-XXL"}
    for part, model in models.items():
        random_files.write(base / f"models/text_encoders/{part}.safetensors", random_files.architecture(model))
    gpu_comfy.write_stand_in(stand_in := base / "models/diffusion_models" / gpu_comfy.STAND_IN, 2 if small else 34)
    stocks_latents = {}

    def turn(limit, who):
        with (
            session.vram_limited_to(limit),
            gpu_comfy.serving(comfy, base, ["--cpu"] if small else [], session.deadline) as server,
        ):

            def graph(animal, weight):
                prompt = PROMPT.format(animal=animal, weight=weight)
                return gpu_comfy.graph(who, list(models), prompt, 64 if small else 1024)

            first, *edits = [server.run(graph(animal, 1.2))[0] for animal in ANIMALS]
            reweighted, path = server.run(graph(ANIMALS[-1], 1.3))
            queued = [seconds for seconds, _ in server.run_queued([graph(animal, 1.2) for animal in QUEUED])]
            latent, log = load_file(path)["latent_tensor"].clone(), server.log()
        if who == "stock":
            stocks_latents[limit] = latent
        stocks = stocks_latents.get(limit)
        return [
            *(f"{seconds:.2f} s" for seconds in (first, statistics.median(edits), reweighted, statistics.mean(queued))),
            "" if who == "stock" or stocks is None else f"{(latent - stocks).norm() / stocks.norm():.0e}",
            "on" if "DynamicVRAM support detected and enabled" in log else "off",
            "; ".join(dict.fromkeys(line.split("Triptych: ")[1] for line in log.splitlines() if "Triptych: " in line)),
        ]

    session.table(
        f"From a prompt edit to the end of the first sampler step, in ComfyUI {comfy_host.version(comfy)}, "
        f"with {', '.join(models.values())} in fp16 and a diffusion model of {stand_in.stat().st_size / GIB:.1f} GiB",
        *("VRAM, loader", "First run", "A word edited, median of three", "A weight edited", "Each of eight queued"),
        *("Latent's difference from stock's", "Dynamic VRAM", "Notices"),
    )
    for limit in LIMITS[:1] if small else LIMITS:
        for who in CONTESTANTS:
            session.row(f"{limit} GiB, {who}", lambda limit=limit, who=who: turn(limit, who))


def main(options):
    began, comfy = time.monotonic(), options.comfy or max(comfy_host.installations(), key=_release, default=None)
    with tempfile.TemporaryDirectory(dir=options.folder, ignore_cleanup_errors=True) as folder:
        os.environ["TRIPTYCH_CACHE_DIR"] = "off"
        session = Session(options, Path(folder).resolve())
        if session.device == torch.device("cpu"):
            sys.exit("torch finds no GPU. --rehearse runs the same steps on the CPU.")
        if not options.rehearse and shutil.disk_usage(folder).free < 25 * GIB:
            sys.exit(f"The random files need 25 GiB in {Path(folder).parent}. Choose another place with --folder.")
        session.say("# A rehearsal on the CPU: these times mean nothing" if options.rehearse else "# GPU figures")
        session.say("", "```", doctor.report(host_device=session.device), "```")
        run_checks(session)
        time_the_engine(session)
        if comfy is None:
            session.say("", "The comparison with stock is left out: name a ComfyUI with --comfy.")
        else:
            time_in_comfy(session, comfy.resolve())
    session.say("", f"{session.failures} failed, in {time.monotonic() - began:.0f} s.")
    return session.failures


def _release(comfy):
    return [int(number) for number in comfy_host.version(comfy).split(".")[:2]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--comfy", type=Path, help="by default, the newest in COMFYUI_PATH or under ~/comfy")
    parser.add_argument("--folder", type=Path, help="where the files are written, and removed afterwards")
    parser.add_argument("-o", "--output", type=Path, help="also append the report to this file")
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--rehearse", action="store_true")
    arguments = parser.parse_args()
    triptych = comfy_host.import_pack()  # it need not be installed; the modules below import it
    import gpu_checks
    import gpu_comfy
    import random_files
    from triptych.engine import doctor
    from triptych.model_management import pick_device

    sys.exit(1 if main(arguments) else 0)
