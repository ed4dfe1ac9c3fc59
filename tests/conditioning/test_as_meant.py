"""A1111's results, embeddings as people have them, and text that must not be dropped in silence."""

import shutil

import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import triptych
from support.checks import assert_close, assert_same_result
from support.shallow import randn
from support.tiny import reference
from triptych.conditioning import view
from triptych.conditioning.prompts import Controls


def chunk_words(pipeline, prompt, syntax="a1111"):
    (encoder, *_) = view.token_view(pipeline.encoders, pipeline.read(prompt, Controls(syntax)))["encoders"]
    return [[cell["text"].strip() for cell in chunk["tokens"][1:-1]] for chunk in encoder["chunks"]]


def a(count):
    return ["a"] * count


@pytest.mark.parametrize(
    "chunks",
    [
        [[*a(70), ","], ["b"] * 6],  # the tag after the comma moves whole
        [[*a(55), ","], ["b"] * 20],  # as far back as A1111 looks
        [[*a(54), ",", *["b"] * 20], ["b"]],  # one further
        [[*a(70), ",", *["b"] * 4]],  # it fits
        [[*a(70), ",", *["b"] * 4], [",", "c"]],  # the tag ends with the chunk
        [[*a(70), ","], [*["b"] * 60, ","], ["c"] * 15],
    ],
    ids=lambda chunks: "+".join(str(len(chunk)) for chunk in chunks),
)
def test_a1111_moves_a_tag_whole(sd3, chunks):
    assert chunk_words(sd3, " ".join(word for chunk in chunks for word in chunk)) == chunks


def test_a1111_chunks_differ_from_comfys(sd3):
    assert list(map(len, chunk_words(sd3, "a " * 70 + ", " + "b " * 6, "comfy"))) == [75, 2]
    assert list(map(len, chunk_words(sd3, "a " * 73 + "(b b b:1.2)"))) == [75, 1]  # ComfyUI moves a short group
    assert list(map(len, chunk_words(sd3, "a " * 73 + "embedding:only_l b"))) == [73, 4]
    assert chunk_words(sd3, "a BREAK BREAK b BREAK") == [["a"], [], ["b"]]


@pytest.fixture(scope="module")
def clip(tiny):
    return triptych.load(tiny.folder("clip"))


@pytest.mark.parametrize("weighting", ["a1111", "a1111_no_norm"])
def test_a1111_weights_each_chunk_alone(tiny, clip, weighting):
    expected = []
    for text, weights in (("a red fox", [1, 1, 1.3, 1, 1]), ("deep snow", [1, 0.6, 1, 1])):
        z = reference(tiny.model("clip"), torch.tensor([clip.tokenize(text)]))
        weighted = z * torch.tensor(weights)[:, None]
        expected.append(weighted * z.mean() / weighted.mean() if weighting == "a1111" else weighted)
    out = triptych.combine("raw", clip).encode("a (red:1.3) fox BREAK (deep:0.6) snow", "a1111", weighting)
    assert_close(out.cond, torch.cat(expected, 1))


@pytest.mark.parametrize(("factor", "has_notice"), [(-1, True), (5, True), (1.01, False)])
def test_a_mean_near_zero_gets_a_notice(tiny, clip, factor, has_notice):
    z = reference(tiny.model("clip"), torch.tensor([clip.tokenize("a " * 70 + "red")]))[0]
    weight = 1 + float((z.sum() / factor - z.sum()) / z[-2].sum())  # restoring the mean then multiplies by `factor`
    pipeline, prompt = triptych.combine("raw", clip), "a " * 70 + f"(red:{weight:.6f})"
    plain, out = pipeline.encode_many(["a fox", prompt], "a1111", "a1111")
    assert_close(out.cond[0, 0], z[0] * factor, 1e-2)
    assert any("a1111_no_norm" in notice for notice in out.notices) == has_notice and plain.notices == []
    assert not any("mean" in notice for notice in pipeline.encode(prompt, "a1111", "a1111_no_norm").notices)


def with_embeddings(sd3, folder):
    return triptych.combine("sd3", *(bound.encoder for bound in sd3.encoders.values()), embeddings=folder)


@pytest.mark.parametrize("is_old", [False, True])
def test_an_embedding_in_a_parameter_dict(sd3, tmp_path, is_old):
    held = torch.nn.ParameterDict({"*": torch.nn.Parameter(randn(2, 768))})
    if is_old:
        del held._keys  # torch 1.11 had none
    torch.save({"string_to_token": {"*": torch.tensor(265)}, "string_to_param": held}, tmp_path / "held.pt")
    save_file({"emb_params": randn(2, 768)}, tmp_path / "plain.safetensors")
    pipeline = with_embeddings(sd3, tmp_path)
    assert_same_result(pipeline.encode("a embedding:held"), pipeline.encode("a embedding:plain"))


def test_an_embedding_for_several_encoders(sd3, tmp_path):
    vectors = {"clip_l": randn(1, 768), "t5": randn(2, 4096, seed=1), "llama": randn(3, 4096, seed=2)}
    save_file(vectors, tmp_path / "two.safetensors")
    save_file({"clip_l": vectors["clip_l"], "llama": vectors["llama"]}, tmp_path / "other.safetensors")
    pipeline = with_embeddings(sd3, tmp_path)
    tokens = pipeline.tokenize("embedding:two", Controls())
    for key, name in (("l", "clip_l"), ("t5xxl", "t5")):
        assert torch.equal(torch.stack([token for token, _ in tokens[key][0] if torch.is_tensor(token)]), vectors[name])
    (notice,) = pipeline.encode("embedding:two").notices
    assert '"two" gives nothing to CLIP-G.' in notice
    (notice,) = pipeline.encode("embedding:other").notices
    assert "nothing to CLIP-G or T5-XXL" in notice


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("<lora:x:1>", "Load LoRA"),  # T5 has no token for < or {, which is the same mistake
        ("a {red|grey} fox", "choice"),
        ("a <|endoftext|> b", "control token"),
        ("embedding:only_l:1.2 fox", 'Write "(embedding:only_l:1.2)"'),
        ("blurry, (only_l:1.2), text", 'Write "embedding:only_l"'),
    ],
)
def test_one_notice_from_three_encoders(sd3, prompt, expected):
    (notice,) = view.token_view(sd3.encoders, sd3.read(prompt, Controls()))["notices"]
    assert expected in notice


def test_text_that_is_not_read_gets_a_notice(sd3, shallow):
    clip_l, clip_g, t5 = (bound.encoder for bound in sd3.encoders.values())
    sdxl, flux = triptych.combine("sdxl", clip_l, clip_g), triptych.combine("flux", clip_l, t5)
    uneven = triptych.combine("sdxl", triptych.load(shallow.path("l_long")), clip_g)
    for pipeline, prompt, options, expected in (
        (flux, "a", {"texts": {"clip_l": "fox " * 80}}, "(clip_l_text) is cut"),
        (sdxl, "a", {"texts": {"clip_l": "b", "clip_g": "c"}}, "The main text is not used"),
        (sdxl, "a", {"texts": {"t5": "b"}}, "(t5_text) is not used"),
        (sdxl, "a", {"texts": {"clip_l": "b"}, "strengths": {"clip_l": 0}}, "(clip_l_text) is not used"),
        (uneven, "fox " * 245, {}, "CLIP-G's text is longer than the other CLIP's, and is cut after 248"),
    ):
        (notice,) = pipeline.encode(prompt, **options).notices
        assert expected in notice
    assert uneven.encode("a fox").notices == []
    own = uneven.encode("a fox", texts={"clip_l": "fox " * 100})
    assert own.cond.shape[1] == 154 and own.notices == []


def test_a_replaced_vocabulary_gives_its_own_ids(tiny, tmp_path):
    def write_vocabulary(fox):
        tokenizer = Tokenizer(models.WordLevel({"?": 0, "fox": fox, "dog": 3 - fox}, "?"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        tokenizer.save(str(tmp_path / "new.json"))
        (tmp_path / "new.json").replace(folder / "tokenizer.json")

    folder = shutil.copytree(tiny.folder("llama"), tmp_path / "llama")
    write_vocabulary(1)
    encoder = triptych.load(folder)
    pipeline = triptych.combine("raw", encoder)
    as_dog = pipeline.encode("dog")
    assert encoder.tokenize("fox") == [1]
    write_vocabulary(2)
    assert encoder.tokenize("fox") == [2]
    assert_same_result(pipeline.encode("fox"), as_dog)
