"""Triptych against the fastest other programs on a CPU, on random weights of the real width.

COMFY/.venv/bin/python benchmarks/peers.py COMFY FOLDER [PART...] [--llama-cpp BIN] [--gguf-pack FOLDER] [--rounds 5]

`openvino` needs the package of that name. BIN has llama-bench, from a llama.cpp that was compiled for this processor.
"""

import json
import shutil
import subprocess
import sys
from functools import partial

import torch

import _testbed  # noqa: F401
import comfy_host
import hosted_cases
import hosted_kinds
from hosted_cases import SMALL_VOCABULARY, full_width, generate, ids_of, written
from measuring import (
    GIB,
    interleaved,
    into_page_cache,
    ratio,
    resident_bytes,
    short,
    spread,
    table,
    timed,
    watch_memory,
)

PRECISIONS = ("auto", "fast")


def difference(found, expected):
    return f"{((found - expected).norm() / expected.norm()).item():.2g}"


def ours_on(path, ids):
    """Gives our turns, and our results."""
    encoders = {name: sys.modules["triptych"].load(path, device="cpu", precision=name) for name in PRECISIONS}
    turns = {name: lambda _, one=one: timed(one.hidden_states, ids)[0] for name, one in encoders.items()}
    return turns, {name: one.hidden_states(ids) for name, one in encoders.items()}


def llama_bench(options, path, *arguments):
    """Seconds, after its own warm-up."""
    command = [options.llama_cpp / "llama-bench", "-m", path, "-t", torch.get_num_threads(), "-r", 1, "-o", "json"]
    done = subprocess.run(list(map(str, [*command, *arguments])), capture_output=True, check=True)
    return json.loads(done.stdout)[0]["avg_ns"] / 1e9


def openvino(options):
    """Three blocks of T5-XXL in fp16, on 77 rows"""
    import openvino
    from safetensors.torch import load_file
    from transformers import AutoConfig, T5EncoderModel

    import random_files
    from triptych.encoders.models.config_json import to_config

    model, ids = random_files.architecture("T5-XXL", depth=3), torch.arange(5, 82)[None]
    into_page_cache(path := random_files.write(options.folder / "t5.safetensors", model))
    added = watch_memory(resident_bytes)
    turns, results = ours_on(path, ids)
    memory = dict.fromkeys(PRECISIONS, added())
    config = AutoConfig.for_model(**to_config(model))
    source = T5EncoderModel.from_pretrained(None, config=config, state_dict=load_file(path), dtype=torch.float32)
    exact = source(ids).last_hidden_state
    converted, core = openvino.convert_model(source, example_input={"input_ids": ids}), openvino.Core()
    for kind in ("f32", "bf16") if "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES") else ("f32",):
        added, name = watch_memory(resident_bytes), f"OpenVINO, {kind}"
        compiled = core.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": kind})
        results[name] = torch.from_numpy(compiled(ids.numpy())[0])
        turns[name], memory[name] = lambda _, compiled=compiled: timed(compiled, ids.numpy())[0], added()
    times = interleaved(turns, options.rounds)
    rows = [
        [name, spread(times[name]), *(ratio(times[name], times[ours]) for ours in PRECISIONS)]
        + [difference(results[name], exact), short(memory[name] / GIB, 2)]
        for name in turns
    ]
    table(["", "Seconds", "Over `auto`", "Over `fast`", "Error", "Added GiB"], rows)
    path.unlink()


def comfyui_gguf(path, architecture):
    """What its CLIPLoaderGGUF does, but with the sizes of the reduced file, and every block's output computed."""
    import comfy.sd
    import nodes

    loader = nodes.NODE_CLASS_MAPPINGS["CLIPLoaderGGUF"]
    sizes = {"num_hidden_layers": architecture.depth, "vocab_size": architecture.vocab}
    options = {"custom_operations": sys.modules[loader.__module__].GGMLOps, "qwen3_4b_model_config": sizes}
    states = loader().load_data([str(path)])
    clip = comfy.sd.load_text_encoder_state_dicts(states, None, comfy.sd.CLIPType.FLUX2, options)
    return lambda ids: clip.cond_stage_model.qwen3_4b.transformer(ids, dtype=torch.float32)[0]


def with_config(folder, kind, architecture):
    """The kind's file, with the config.json that the library needs for a model of reduced size."""
    from triptych.encoders.models.config_json import to_config

    shutil.rmtree(own := folder / "with config", ignore_errors=True)
    own.mkdir()
    (own / "model.safetensors").hardlink_to(hosted_kinds.paths(kind, folder / "models")[0])
    (own / "config.json").write_text(json.dumps(to_config(architecture)), "utf-8")
    return own


def prompts(options):
    """Six blocks of Qwen3-4B on 64 rows. For int8 convrot, llama.cpp has Q8_0"""
    import random_gguf

    ids, model, gguf, rows = torch.tensor([ids_of(0, 64)]), random_gguf.model(6), options.folder / "a.gguf", []
    if options.gguf_pack:
        comfy_host.add_nodes(options.gguf_pack)
    rotated = full_width("z_image", 6, "int8_convrot", vocab_size=SMALL_VOCABULARY)
    with written(rotated):
        for kind in ("F16", "Q8_0", "Q4_0", "Q4_K", "int8 convrot"):
            random_gguf.write(gguf, model, kind if kind != "int8 convrot" else "Q8_0")
            into_page_cache(gguf)
            path = gguf if kind != "int8 convrot" else with_config(options.folder, rotated, model)
            turns = ours_on(path, ids)[0]
            # Without `-embd` it would run the second half of the last block on one row only.
            turns["llama.cpp"] = lambda _: llama_bench(options, gguf, "-p", 64, "-n", 0, "-embd", 1)
            if options.gguf_pack and path == gguf:
                pack = comfyui_gguf(gguf, model)
                turns["pack"] = lambda _, pack=pack: timed(pack, ids)[0]
            times = interleaved(turns, options.rounds)
            over = [ratio(times["llama.cpp"], times[name]) for name in PRECISIONS]
            rows.append(
                [kind, spread(times["auto"]), *over, ratio(times["pack"], times["auto"]) if "pack" in times else ""]
            )
    table(["File", "`auto`, s", "llama.cpp over `auto`", "llama.cpp over `fast`", "ComfyUI-GGUF over `auto`"], rows)
    gguf.unlink()
    shutil.rmtree(path)


def generation(options):
    """Tokens a second on int8 convrot, and llama.cpp's on Q8_0 of the same shapes, both with a small vocabulary"""
    import random_gguf

    def rate(clip, number):
        few, many = (timed(generate, clip, ids_of(number + 100 * length, 2), length)[0] for length in (4, 36))
        return 32 / (many - few)

    gguf, rows = options.folder / "a.gguf", []
    for title, name, depth in (("Qwen3-0.6B", "anima", 28), ("Qwen3-4B", "z_image", 12)):
        kind = full_width(name, depth, "int8_convrot", vocab_size=SMALL_VOCABULARY)
        random_gguf.write(gguf, random_gguf.model(depth, title), "Q8_0")
        into_page_cache(gguf)
        with written(kind) as names:
            turns = {one: partial(rate, hosted_kinds.ours(kind, names, precision=one)) for one in PRECISIONS}
            turns["llama.cpp"] = lambda _: 32 / llama_bench(options, gguf, "-p", 0, "-n", 32)
            rates = interleaved(turns, options.rounds)
        over = [ratio(rates[one], rates["llama.cpp"]) for one in PRECISIONS]
        rows.append([f"{title}, {depth} blocks", *map(spread, rates.values()), *over])
    table(["Model", "`auto`", "`fast`", "llama.cpp", "`auto` over llama.cpp", "`fast` over llama.cpp"], rows)
    gguf.unlink()


if __name__ == "__main__":
    parser = hosted_cases.parser(__doc__, parts := (openvino, prompts, generation))
    parser.add_argument("--llama-cpp", type=hosted_cases.absolute, help="the folder of its programs")
    parser.add_argument("--gguf-pack", type=hosted_cases.absolute, help="ComfyUI-GGUF")
    hosted_cases.run_parts(parser.parse_args(), parts)
