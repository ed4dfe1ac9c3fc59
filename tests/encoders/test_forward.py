"""Every forward pass against transformers, and the values that others have published."""

import pytest
import torch
import transformers as hf

import triptych
from support.checks import assert_close, error, padded_batch
from support.processors import quickest_at
from support.tiny import MODELS, reference
from triptych.encoders.models import layers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["A red fox sleeps under an old oak tree, in the first snow of winter.", "Hello world", "A"]


@pytest.mark.parametrize("name", MODELS)
def test_seeded_models_on_padded_batches(tiny, name):
    encoder, (ids, mask) = triptych.load(tiny.folder(name)), padded_batch()
    for layer in (None, 0, 1, -2, -1):
        ours, theirs = encoder.hidden_states(ids, mask, layer), reference(tiny.model(name), ids, mask, layer)
        assert ours.dtype == torch.float32
        assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["llama", "falcon_40b", "t5"])
def test_left_padding(tiny, name):
    ids, mask = padded_batch()
    mask = mask.flip(1)
    ours = triptych.load(tiny.folder(name)).hidden_states(ids, mask)
    assert_close(ours[mask.bool()], reference(tiny.model(name), ids, mask)[mask.bool()])


@pytest.mark.parametrize("name", ["umt5", "qwen3", "clip_long"])
def test_long_sequences_in_slices_of_queries(tiny, name, monkeypatch):
    monkeypatch.setattr(layers, "_SCORES", 9000)
    ids = torch.randint(3, 300, (1, 240), generator=torch.Generator().manual_seed(1))
    assert_close(triptych.load(tiny.folder(name)).hidden_states(ids), reference(tiny.model(name), ids))


@pytest.mark.parametrize("repo", ["google/flan-t5-small", "google-t5/t5-small", SMOL])
def test_real_models(repo):
    encoder, words = triptych.load(repo), hf.AutoTokenizer.from_pretrained(repo)
    model = (hf.AutoModel if repo == SMOL else hf.T5EncoderModel).from_pretrained(repo, dtype=torch.float32)
    assert [encoder.tokenize(prompt) for prompt in PROMPTS] == words(PROMPTS).input_ids
    batch = words(PROMPTS, padding=True, padding_side="right", return_tensors="pt")
    for layer in (None, 3):
        expected = reference(model, batch.input_ids, batch.attention_mask, layer)
        assert_close(encoder.hidden_states(batch.input_ids, batch.attention_mask, layer), expected)


def test_bumblebees_published_values():
    hidden = triptych.load("google-t5/t5-small").hidden_states([[37, 32099, 10681, 16, 32098, 2447, 1]])
    expected = [[0.0713, -0.1633, -0.0978], [-0.0314, -0.3135, -0.1801], [-0.2863, 0.0751, -0.0536]]
    torch.testing.assert_close(hidden[0, 1:4, 1:4], torch.tensor(expected), atol=1e-4, rtol=0)


def test_published_token_ids(tiny):
    t5 = triptych.load("google/flan-t5-small")
    assert t5.tokenize("Hello world") == [8774, 296, 1]
    assert t5.tokenize("A long paragraph for summarization.") == [71, 307, 8986, 21, 4505, 1635, 1707, 5, 1]
    assert len(t5.tokenize("This is a T5 example")) == 8
    assert len(triptych.load(tiny.folder("clip")).tokenize("This is a CLIP example")) == 7


def test_bf16_products_stay_close_where_fp16_would_overflow():
    exact, quick = (triptych.load("google/flan-t5-small", precision=precision) for precision in ("fp32", "bf16"))
    ids = [exact.tokenize(PROMPTS[0])]
    assert exact.hidden_states(ids, layer=-2).abs().max() > torch.finfo(torch.float16).max / 2
    with quickest_at("BFloat16"):
        assert 1e-4 < error(quick.hidden_states(ids), exact.hidden_states(ids)) < 0.05


def test_raw_target_is_the_encoders_own_output(tiny):
    encoder, model = triptych.load(tiny.folder("clip")), tiny.model("clip")
    ids = torch.tensor([encoder.tokenize("a red fox")])
    out = triptych.combine("raw", encoder).encode("a red fox")
    assert_close(out.cond, reference(model, ids))
    assert_close(out.pooled, model.text_model(ids).pooler_output)
    assert out.extras["attention_mask"].tolist() == [[1] * 5]
    for layer in (-1, -2, 1):
        out = triptych.combine("raw", encoder, layer=layer).encode("a red fox")
        assert_close(out.cond, reference(model, ids, layer=layer))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2],), r"\[batch, tokens\]"),
        (([[1, 2], [3]],), "one length"),
        (([[1, 49408]],), "ids 0 to 49407"),
        (([[-1]],), "ids 0 to"),
        (([[1] * 78],), "1 to 77 tokens"),
        (([[1, 2]], [[1]]), "same shape"),
        (([[1]], None, 4), "layers -4 to 3"),
    ],
)
def test_bad_arguments(tiny, arguments, message):
    with pytest.raises(triptych.TriptychError, match=message):
        triptych.load(tiny.folder("clip")).hidden_states(*arguments)
