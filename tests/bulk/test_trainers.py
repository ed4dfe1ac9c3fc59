"""The trainers' cache formats, against the trainers' own checks, loaders and encoding."""

import json
import shutil
from types import SimpleNamespace

import ftfy
import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from support.checks import assert_close, needs_links, run_cli
from support.oracles import clip_tokenizer, hash_no_weights, oracles_in, qwen_tokenizer, t5_tokenizer
from support.trainers import trainer_module

CAPTIONS = {
    "a.b": "Wow! a (red) fox \\(x\\) &amp; it’s more",
    "long": " ".join(f"fox on hill {n}," for n in range(200)),
}


@pytest.fixture(scope="module")
def oracles(store):
    return oracles_in(store)


def dataset(folder, captions):
    folder.mkdir(exist_ok=True, parents=True)
    for name, text in captions.items():
        (folder / f"{name}.png").write_bytes(b"an image")
        (folder / f"{name}.txt").write_text(text, encoding="utf-8")
    return folder


@pytest.fixture
def encode(oracles, capsys, monkeypatch):
    hash_no_weights(monkeypatch)
    keys = {"sdxl": ["l12", "g"], "sd3": ["l", "g", "t5"], "flux": ["l", "t5"], "wan": ["umt5"]}
    keys |= {"qwen_image": ["qwen2"], "z_image": ["qwen3"]}

    def run(format, target, source, folder, *more):
        options = ["--format", format, "--target", target, *oracles.arguments(*keys[target]), *more]
        return run_cli(capsys, "encode", "--prompts", source, "-o", folder, *options)

    return run


class PinnedClipTokenizer:
    """sd-scripts pins transformers 4.54 and ftfy. Its CLIPTokenizer calls ftfy first, unlike that of 5."""

    def __init__(self, name):
        vars(self)["tokenizer"] = clip_tokenizer(name_or_path=name)  # one for each name: CLIP-G's gets another pad id

    def __getattr__(self, name):
        return getattr(self.tokenizer, name)

    def __setattr__(self, name, value):
        setattr(self.tokenizer, name, value)

    def __call__(self, text, **options):
        return self.tokenizer(
            ftfy.fix_text(text) if isinstance(text, str) else list(map(ftfy.fix_text, text)), **options
        )


def sd_scripts(target, options, oracles, monkeypatch):
    """Its strategies for tokenising, encoding and caching, and the models."""
    module = trainer_module("sd-scripts", f"library.strategy_{target}")

    def tokenizer(self, kind, name, **more):
        return t5_tokenizer() if "t5" in name else PinnedClipTokenizer(name)

    monkeypatch.setattr(module.TokenizeStrategy, "_load_tokenizer", tokenizer)
    t5_mask, lg_mask = "--apply-t5-attn-mask" in options, "--apply-lg-attn-mask" in options
    length = [value for value in options if isinstance(value, int)]
    if target == "sdxl":
        strategies = module.SdxlTokenizeStrategy(*length or [None]), module.SdxlTextEncodingStrategy()
        caching = module.SdxlTextEncoderOutputsCachingStrategy(True, 2, False)
        return *strategies, caching, [oracles.unprojected("l12"), oracles.model("g")]
    if target == "flux":
        strategies = module.FluxTokenizeStrategy(*length), module.FluxTextEncodingStrategy(t5_mask)
        caching = module.FluxTextEncoderOutputsCachingStrategy(True, 2, False, apply_t5_attn_mask=t5_mask)
        return *strategies, caching, [oracles.unprojected("l"), oracles.model("t5")]
    strategies = module.Sd3TokenizeStrategy(*length), module.Sd3TextEncodingStrategy(lg_mask, t5_mask)
    caching = module.Sd3TextEncoderOutputsCachingStrategy(True, 2, False, False, lg_mask, t5_mask)
    return *strategies, caching, [oracles.model(key) for key in ("l", "g", "t5")]


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("sdxl", []),
        ("sdxl", ["--max-token-length", 150]),
        ("sd3", []),
        ("sd3", ["--pad-to", 32, "--apply-t5-attn-mask", "--apply-lg-attn-mask"]),
        ("flux", []),
        ("flux", ["--pad-to", 32, "--apply-t5-attn-mask"]),
    ],
)
def test_sd_scripts(oracles, encode, tmp_path, monkeypatch, target, options):
    tokenize, encoding, caching, models = sd_scripts(target, options, oracles, monkeypatch)
    captions = {**CAPTIONS, "full": "fox " * 75} if 150 in options else CAPTIONS
    folder = dataset(tmp_path / "10_fox", captions)
    assert encode("sd-scripts", target, tmp_path, tmp_path, *options)[0] == 0
    infos = [
        SimpleNamespace(caption=text, text_encoder_outputs_npz=tmp_path / f"{n}.npz") for n, text in captions.items()
    ]
    caching.cache_batch_outputs(tokenize, models, encoding, infos)
    for name, info in zip(captions, infos, strict=True):
        path = caching.get_outputs_npz_path(str(folder / f"{name}.png"))
        assert caching.is_disk_cached_outputs_expected(path)
        assert set(np.load(path)) == {*np.load(info.text_encoder_outputs_npz), "triptych"}
        pairs = zip(
            caching.load_outputs_npz(path), caching.load_outputs_npz(info.text_encoder_outputs_npz), strict=True
        )
        for ours, theirs in pairs:
            assert ours.dtype == theirs.dtype
            assert_close(torch.from_numpy(ours), torch.from_numpy(theirs))


def musubi_encoding(target, oracles, prompts):
    if target == "wan":
        t5 = trainer_module("musubi-tuner", "musubi_tuner.wan.modules.t5")
        tokenizer = object.__new__(t5.HuggingfaceTokenizer)
        vars(tokenizer).update(tokenizer=t5_tokenizer(), seq_len=512, clean="whitespace")
        model = SimpleNamespace(tokenizer=tokenizer, model=lambda ids, mask: oracles.model("umt5")(ids, mask)[0])
        return t5.T5EncoderModel.__call__(model, prompts, "cpu")
    if target == "qwen_image":
        utils = trainer_module("musubi-tuner", "musubi_tuner.qwen_image.qwen_image_utils")
        rows, masks = utils.get_qwen_prompt_embeds(qwen_tokenizer(), oracles.model("qwen2"), prompts)
    else:
        utils = trainer_module("musubi-tuner", "musubi_tuner.zimage.zimage_utils")
        rows, masks = utils.get_text_embeds(qwen_tokenizer(), oracles.model("qwen3"), prompts)
    return [own[: int(mask.sum())] for own, mask in zip(rows, masks, strict=True)]


@pytest.mark.parametrize(
    ("target", "short", "key"), [("wan", "wan", "t5"), ("qwen_image", "qi", "vl_embed"), ("z_image", "zi", "llm_embed")]
)
def test_musubi(oracles, encode, tmp_path, target, short, key):
    datasets = trainer_module("musubi-tuner", "musubi_tuner.dataset.image_video_dataset")
    captions = {**CAPTIONS, "empty": "", "lines": "\nit’s a fox\nat night"}
    images, cache = dataset(tmp_path / "images", captions), tmp_path / "cache"
    assert "4 encoded" in encode("musubi", target, images, cache, "--dtype", "fp32")[1]
    theirs = datasets.ImageDataset(
        (64, 64), ".txt", 4, 1, False, False, str(images), None, None, str(cache), architecture=short
    )
    items = [item for batch in theirs.retrieve_text_encoder_output_cache_batches(1) for item in batch]
    assert {item.text_encoder_output_cache_path for item in items} == set(
        theirs.get_all_text_encoder_output_cache_files()
    )
    expected = dict(zip(items, musubi_encoding(target, oracles, [item.caption for item in items]), strict=True))

    for name in captions:
        save_file({"latents_1x8x8_float32": torch.zeros(1)}, cache / f"{name}_0064x0064_{short}.safetensors")
    theirs.prepare_for_training()
    loaded = {len(rows): rows for rows in theirs.batch_manager[0][key]}
    for item, rows in expected.items():
        assert_close(loaded[len(rows)], rows)
        with safe_open(item.text_encoder_output_cache_path, "pt") as file:
            ours = file.keys(), file.metadata()
        item.text_encoder_output_cache_path = str(tmp_path / f"{len(rows)}.safetensors")
        getattr(datasets, f"save_text_encoder_output_cache_{target}")(item, rows)
        with safe_open(item.text_encoder_output_cache_path, "pt") as file:
            assert ours[0] == file.keys() and file.metadata().items() <= ours[1].items()


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_in_the_datasets_own_folder_nothing_of_the_users_changes(encode, tmp_path):
    folder = dataset(tmp_path / "10_fox", {"a": "a fox", "b": "a dog", "c": "a cat\nat night", "d": "snow"})
    for name in ("settings.json", "manifest.jsonl", "d_flux_te.npz", "gone_flux_te.npz", "lora.safetensors"):
        (folder / name).write_text("the user's")
    before = contents(folder)

    def run(*more):
        return encode("sd-scripts", "flux", folder, folder, "--pad-to", 8, *more)

    status, out, err = run()
    assert (
        status == 1 and "3 encoded, 0 already done, 1 bad, 1 with" in out and "d_flux_te.npz was not written by" in err
    )
    entries = map(json.loads, (folder / ".triptych/sd-scripts-flux/manifest.jsonl").read_text().splitlines())
    assert [(entry["file_name"], entry["prompt"]) for entry in entries][2] == ("c.png", "a cat")
    assert "other settings (dtype)" in run("--dtype", "fp16")[2]
    assert "3 encoded" in run("--dtype", "fp16", "--overwrite")[1]
    assert np.load(folder / "a_flux_te.npz")["t5_out"].dtype == np.float16
    assert "4 encoded" in encode("musubi", "wan", folder, folder)[1]
    assert list(load_file(folder / "a_wan_te.safetensors")) == ["varlen_t5_bfloat16"]
    assert before.items() <= contents(folder).items()

    # The trainer knows no manifest, so a file that is out of date must go.
    folder, dog = folder.rename(tmp_path / "20_fox"), contents(tmp_path / "20_fox")["b_flux_te.npz"]
    (folder / "a.txt").unlink()
    for ending in ("txt", "png"):
        (folder / f"b.{ending}").rename(folder / f"e.{ending}")
    (folder / "c_flux_te.npz").write_bytes((folder / "c_flux_te.npz").read_bytes()[:-999] + bytes(999))
    assert "1 encoded, 1 already done" in run("--dtype", "fp16")[1]
    assert {path.name[0] for path in folder.glob("*_flux_te.npz")} == set("cdeg")
    assert contents(folder)["e_flux_te.npz"] == dog


@pytest.mark.parametrize(("trainer", "target"), [("musubi", "wan"), ("sd-scripts", "flux")])
def test_another_dataset_of_the_same_name_deletes_nothing(encode, tmp_path, trainer, target):
    for parent in "ab":
        (tmp_path / parent).mkdir()
    first = dataset(tmp_path / "a/images", {"one": "a fox", "two": "a dog"})
    second = dataset(tmp_path / "b/images", {"three": "a fox", "four": "a dog"})
    assert encode(trainer, target, first, tmp_path / "cache")[0] == 0
    before = contents(tmp_path / "cache")
    for _ in ("where it was", "and moved"):
        status, _, err = encode(trainer, target, second, tmp_path / "cache")
        assert status == 1 and "another source" in err and contents(tmp_path / "cache") == before
        first = first.rename(tmp_path / "moved")
    assert "0 encoded" in encode(trainer, target, first, tmp_path / "cache")[1]


def test_files_are_named_after_a_tables_images(encode, tmp_path):
    images = ["x/a.png", str(tmp_path / "out/b.c.jpg"), "y\\a.png", "../outside.png", None]
    lines = [json.dumps({"image_path": image, "caption": f"fox {n}", "tags": "red"}) for n, image in enumerate(images)]
    (source := tmp_path / "a.jsonl").write_text("\n".join(lines))
    status, _, err = encode("sd-scripts", "flux", source, tmp_path / "out", "--pad-to", 8)
    assert status == 1 and "line 4: The image" in err and "line 5: sd-scripts needs the image's name" in err
    written = {name for name in contents(tmp_path) if name.endswith(".npz")}
    assert written == {"out/x/a_flux_te.npz", "out/b.c_flux_te.npz", "out/y/a_flux_te.npz"}
    assert '"fox 0, red"' in (tmp_path / "out/.triptych/sd-scripts-flux/manifest.jsonl").read_text()

    status, out, err = encode("musubi", "wan", source, tmp_path / "flat")
    assert "2 encoded, 0 already done, 3 bad" in out and "line 1 and line 3 have other captions for a_wan_te" in err
    assert {path.name for path in (tmp_path / "flat").glob("*_te.*")} == {
        "b.c_wan_te.safetensors",
        "outside_wan_te.safetensors",
    }


@needs_links
def test_a_file_that_has_a_second_name_is_not_taken_for_a_stale_one(encode, tmp_path):
    (source := tmp_path / "a.csv").write_text("file_name,text\nx/a.png,a fox")
    encode("sd-scripts", "flux", source, tmp_path, "--pad-to", 8)
    (tmp_path / "shortcut").symlink_to(tmp_path / "x", target_is_directory=True)
    (tmp_path / "users_flux_te.npz").touch()
    assert "1 already done" in encode("sd-scripts", "flux", source, tmp_path, "--pad-to", 8)[1]
    assert (tmp_path / "x/a_flux_te.npz").exists() and (tmp_path / "users_flux_te.npz").exists()


def test_two_caption_files_for_one_image(encode, tmp_path):
    folder = dataset(tmp_path, {"a": "a fox", "b": "a dog"})
    (folder / "a.caption").write_text("red, fox")
    shutil.copy(folder / "b.txt", folder / "b.caption")
    _, out, err = encode("musubi", "wan", folder, folder)
    assert "1 encoded, 0 already done, 2 bad" in out and "--caption-extension" in err
    assert (
        "1 encoded, 1 already done, 0 bad"
        in encode("musubi", "wan", folder, folder, "--caption-extension", ".caption")[1]
    )


def test_refusals(encode, tmp_path):
    for format, target, options, message in (
        ("musubi", "flux", [], "the targets are wan, qwen_image, z_image"),
        ("kohya", "flux", [], "Unknown --format"),
        ("sd-scripts", "flux", ["--dtype", "bf16"], "no bf16"),
        ("sd-scripts", "sdxl", ["--clip-skip", 2, "--syntax", "comfy"], "--syntax, --clip-skip: sd-scripts"),
        ("sd-scripts", "flux", ["--max-token-length", 225], "sdxl"),
        ("musubi", "wan", ["--apply-t5-attn-mask"], "for --format sd-scripts"),
    ):
        status, _, err = encode(format, target, tmp_path, tmp_path, *options)
        assert status == 1 and message in err and not list(tmp_path.iterdir())
