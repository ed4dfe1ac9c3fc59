"""Wrote this folder, with commit 35d81a4 as `triptych`. The files stand for users' own, so never write them anew.

    PYTHONPATH=PARENT_OF_THAT_CHECKOUT python record.py COMFYUI CLIP_L CLIP_G T5

Run it with ComfyUI's Python. The encoders are the files l, g and t5 of tests/support/shallow.py.
All weights are random.
"""

import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path[:1] = [str(HERE.parents[1]), str(HERE.parents[2] / "testbed")]

import sentencepiece  # noqa: E402
import tokenizers  # noqa: E402
import transformers as hf  # noqa: E402
from safetensors.torch import save_file  # noqa: E402

import comfy_host  # noqa: E402
import triptych  # noqa: E402
from support import interface  # noqa: E402
from support.tiny import randomise  # noqa: E402

LINES = ["a red fox at night", "an old dog in a park at noon", "a dark, warm photo of a city street"]
PROMPT, IDS = "a (red:1.2) fox at night", [[3, 17, 9, 30, 5, 1]]
ENCODERS = {  # file: (model, dtype, shard size)
    "t5.safetensors": ("t5", "bf16", None),
    "t5.gguf": ("t5", "auto", None),
    "t5.msgpack": ("t5", "fp16", None),
    "t5_fp8/model.safetensors": ("t5", "fp8_scaled", 20_000),
    "umt5_shards/umt5.gguf": ("umt5", "auto", 12_000),
    "llama.safetensors": ("llama", "bf16", None),
    "llama.gguf": ("llama", "auto", None),
    "qwen3_shards/flax_model.msgpack": ("qwen3", "bf16", 20_000),
    "falcon.gguf": ("falcon", "auto", None),
    "clip.safetensors": ("clip", "fp16", None),
}
SLIDERS = {  # file: (encoder, toward, away)
    "t5-time__night.gguf": ("t5.safetensors", "at night", "at noon"),
    "t5-time__debias.gguf": ("t5.safetensors", "dark", "warm"),
    "clip.gguf": ("clip.safetensors", "at night", "at noon"),
    "llama.gguf": ("llama.safetensors", "dark", "warm"),
}
SETS = {  # folder: the arguments after `triptych encode`, for a command that is run in this folder
    "t5": "--prompts captions.csv --column Caption --encoder encoders/t5.safetensors "
    "--slider sliders/t5-time__night.gguf@0.5",
    "clip": "--prompts captions --encoder encoders/clip.safetensors --syntax comfy --max-length 20",
    "llama": "--prompts captions.txt --encoder encoders/llama.gguf --template dog{} --layer -2",
}


def models():
    t5 = {"vocab_size": 64, "d_model": 32, "d_ff": 32, "d_kv": 8, "num_heads": 4, "feed_forward_proj": "gated-gelu"}
    llm = {"vocab_size": 64, "hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 3}
    llama = {**llm, "intermediate_size": 32, "num_key_value_heads": 2}
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 500.0}
    clip = {"hidden_size": 4, "intermediate_size": 8, "num_attention_heads": 2, "projection_dim": 4}
    return {
        "t5": hf.T5EncoderModel(hf.T5Config(**t5, num_layers=3, relative_attention_max_distance=20)),
        "umt5": hf.UMT5EncoderModel(hf.UMT5Config(**t5, num_layers=2)),
        "llama": hf.LlamaModel(
            hf.LlamaConfig(**llama, rope_parameters=rope | {"original_max_position_embeddings": 16})
        ),
        "qwen3": hf.Qwen3Model(hf.Qwen3Config(**llama, head_dim=8)),
        "falcon": hf.FalconModel(hf.FalconConfig(**llm, new_decoder_architecture=True, num_kv_heads=2)),
        "clip": hf.CLIPTextModelWithProjection(hf.CLIPTextConfig(**clip, num_hidden_layers=3, hidden_act="gelu")),
    }


def write_sources(folder):
    pieces = io.BytesIO()
    options = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "normalization_rule_name": "identity"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES * 5), model_writer=pieces, vocab_size=64, hard_vocab_limit=False, **options
    )
    pairs = tokenizers.Tokenizer(tokenizers.models.BPE())
    pairs.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    pairs.train_from_iterator(LINES, tokenizers.trainers.BpeTrainer(vocab_size=64, special_tokens=["<|endoftext|>"]))
    for name, model in models().items():
        randomise(model).save_pretrained(folder / name)
        if "t5" in name:
            (folder / name / "spiece.model").write_bytes(pieces.getvalue())
        elif name != "clip":
            pairs.save(str(folder / name / "tokenizer.json"))


def write_files(sources):
    numbers, record = {}, {"prompt": PROMPT, "ids": IDS, "encoders": {}, "sliders": {}, "sets": SETS}
    for name, (model, dtype, shard_size) in ENCODERS.items():
        first, *_ = triptych.load(sources / model).save(HERE / "encoders" / name, dtype, shard_size)
        name, encoder = first.relative_to(HERE).as_posix(), triptych.load(first)
        record["encoders"][name] = encoder.tokenize(LINES[0])
        numbers[name] = encoder.hidden_states(IDS)
    for name, (source, toward, away) in SLIDERS.items():
        triptych.make_slider(triptych.load(HERE / "encoders" / source), toward, away, HERE / "sliders" / name)
    for name, (source, _, _) in SLIDERS.items():
        record["sliders"][f"sliders/{name}"] = f"encoders/{source}"
        for keep_norm in (True, False):
            steered = triptych.load(HERE / "encoders" / source).steer(HERE / "sliders" / name, 1.5, keep_norm)
            numbers[f"sliders/{name} keep_norm={keep_norm}"] = triptych.combine("raw", steered).encode(PROMPT).cond
    save_file(numbers, HERE / "numbers.safetensors")
    return record


def write_sets(sd3_files):
    def encode(name, *arguments):
        command = [sys.executable, "-m", "triptych.cli", "encode", *arguments, "-o", f"sets/{name}"]
        subprocess.run(command, cwd=HERE, check=True)

    (HERE / "captions.csv").write_text(f'id,Caption\n1,{LINES[0]}\n\n3,"{LINES[2]}"\n4,a 狐\n', "utf-8")
    (HERE / "captions.txt").write_text(f"{LINES[0]}\n\n{LINES[1]}\n", "utf-8")
    (HERE / "captions/10_fox").mkdir(parents=True)
    (HERE / "captions/10_fox/a.b.txt").write_text(f"{PROMPT}\n", "utf-8")
    (HERE / "captions/dog.txt").write_text(LINES[1], "utf-8")
    for name, arguments in SETS.items():
        encode(name, *arguments.split())
    # An SD3 row has 2.5 MB, so this set is left as a run that was killed before its first row would leave it.
    encode("sd3", "--prompts", "captions.txt", "--target", "sd3", *(f"--encoder={path}" for path in sd3_files))
    for path in (HERE / "sets/sd3").iterdir():
        if path.name != "settings.json":
            path.unlink()


def main(comfy, *sd3_files):
    with tempfile.TemporaryDirectory() as scratch:
        write_sources(Path(scratch))
        files = write_files(Path(scratch))
        write_sets(sd3_files)
        comfy_host.boot(comfy, scratch, "--cpu")
        described = {
            "nodes": {name: interface.node(name) for name in triptych.NODE_CLASS_MAPPINGS},
            "calls": {call: interface.parameters(call) for call in interface.CALLS},
            "commands": interface.commands(),
        }
    for name, value in (("files.json", files), ("interface.json", described)):
        (HERE / name).write_text(json.dumps(value, indent=1) + "\n", "utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
