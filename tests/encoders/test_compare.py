"""compare, against the same figures worked out from transformers' own hidden states."""

import re

import pytest
import sentencepiece
import torch
import transformers as hf
from safetensors.torch import save_file

import triptych
from support import ggufs, tiny_vocabularies
from support.checks import run_cli
from support.tiny import text_model
from triptych import TriptychError
from triptych.encoders.compare import measuring
from triptych.notices import gathering
from triptych.tokenizers.shipped import clip_vocabulary

PROMPTS = ["a red fox runs", "ein (fuchs:1.2) in the snow 1234", "fox"]


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    """For each model: its vocabulary's file, and that library's own way to get ids."""
    folder = tmp_path_factory.mktemp("vocabularies")
    (folder / "spiece.model").write_bytes(tiny_vocabularies.spiece())
    pieces, pairs = sentencepiece.SentencePieceProcessor(str(folder / "spiece.model")), tiny_vocabularies.byte_pairs()
    pairs.save(str(folder / "tokenizer.json"))
    return {
        "t5": (folder / "spiece.model", lambda text: pieces.encode(text, add_eos=True)),
        "qwen3": (folder / "tokenizer.json", lambda text: pairs.encode(text).ids),
        "clip": (None, clip_vocabulary().wrapped),
    }


def changed(tiny, name, folder, only=""):
    """A copy with noise on the matrices whose names hold `only`."""
    model, generator = type(tiny.model(name)).from_pretrained(tiny.folder(name)), torch.Generator().manual_seed(1)
    for key, parameter in model.named_parameters():
        if parameter.ndim == 2 and only in key:
            parameter.data = parameter.data * (1 + torch.randn(parameter.shape, generator=generator) / 20)
    model.save_pretrained(folder)
    return model.eval()


def states(model, sequences):
    """[blocks, all tokens, width], the last with the final norm."""
    with torch.no_grad():
        outs = [text_model(model)(input_ids=torch.tensor([ids]), output_hidden_states=True) for ids in sequences]
    return torch.cat([torch.cat([*out.hidden_states[1:-1], out.last_hidden_state]) for out in outs], 1).double()


def relative(a, b):
    return ((b - a).norm() / a.norm()).item()


@pytest.mark.parametrize("name", ["t5", "qwen3", "clip"])
def test_the_figures(tiny, vocabularies, tmp_path, monkeypatch, name):
    monkeypatch.setattr(measuring, "_ROWS_PER_PASS", 30)  # several passes
    file, tokenize = vocabularies[name]
    sequences, model = list(map(tokenize, PROMPTS)), changed(tiny, name, tmp_path)
    a, b = states(tiny.model(name), sequences), states(model, sequences)
    found = triptych.compare(triptych.load(tiny.folder(name), tokenizer=file), tmp_path, PROMPTS)

    assert found.error == pytest.approx(relative(a[-1], b[-1]), rel=1e-3) and found.error > 0.01
    cosine = torch.cosine_similarity(a[-1].flatten(), b[-1].flatten(), 0).item()
    assert 1 - found.cosine == pytest.approx(1 - cosine, rel=1e-3)
    assert found.blocks == pytest.approx([relative(x, y) for x, y in zip(a, b, strict=True)], rel=1e-3)
    places = [(prompt, n) for prompt, ids in zip(PROMPTS, sequences, strict=True) for n in range(len(ids))]
    worst = sorted(zip(map(relative, a[-1], b[-1]), places, strict=True), reverse=True)[:5]
    assert [token.error for token in found.worst] == pytest.approx([error for error, _ in worst], rel=1e-3)
    assert (found.worst[0].prompt, found.worst[0].position) == worst[0][1]
    assert (found.prompts, found.tokens) == (3, len(places))


def test_the_drift_starts_at_the_block_that_changed(tiny, vocabularies, tmp_path):
    changed(tiny, "t5", tmp_path, only="block.1.")
    found = triptych.compare(tiny.folder("t5"), triptych.load(tmp_path, tokenizer=vocabularies["t5"][0]))
    assert found.blocks[0] == 0 < found.blocks[1] and found.prompts == len(measuring.PROMPTS)


def test_a_clip_that_differs_only_in_its_projection(tiny, tmp_path):
    model = changed(tiny, "clip", tmp_path, only="text_projection")
    found = triptych.compare(tiny.folder("clip"), tmp_path, "a fox")
    ids = torch.tensor([clip_vocabulary().wrapped("a fox")])
    expected = relative(tiny.model("clip")(ids).text_embeds, model(ids).text_embeds)
    assert found.error == 0 and found.pooled_error == pytest.approx(expected, rel=1e-3)
    assert "same numbers" not in str(found)


def test_a_copy_a_slider_and_a_lora(tiny, tmp_path):
    clip = triptych.load(tiny.folder("clip"))
    same = triptych.compare(clip, tiny.folder("clip"), ["", "a fox"])
    assert (same.error, same.worst, same.blocks) == (0, [], [0, 0, 0]) and same.cosine == pytest.approx(1)
    assert "The two give the same numbers." in str(same)
    steered = triptych.compare(clip, clip.steer(ggufs.write_vector(tmp_path / "v.gguf", {1: torch.arange(64.0)})), "a")
    assert steered.blocks[0] == 0 < steered.blocks[1] and "with a slider" in steered.other
    stem = "lora_te_text_model_encoder_layers_2_mlp_fc1"
    pair = {f"{stem}.lora_up.weight": torch.ones(96, 1), f"{stem}.lora_down.weight": torch.ones(1, 64)}
    save_file(pair, tmp_path / "lora.safetensors")
    tuned = triptych.compare(clip, clip.lora(tmp_path / "lora.safetensors"), "a")
    assert tuned.blocks[1] == 0 < tuned.error and "with a LoRA" in tuned.other


def test_a_long_prompt_loses_no_token(tiny, tmp_path):
    model = changed(tiny, "clip", tmp_path)
    start, *inner, end = clip_vocabulary().wrapped("a red fox, " * 25)
    sequences = [[start, *inner[:75], end], [start, *inner[75:], end]]
    with gathering() as notices:
        found = triptych.compare(tiny.folder("clip"), tmp_path, "a red fox, " * 25)
    expected = relative(states(tiny.model("clip"), sequences)[-1], states(model, sequences)[-1])
    assert found.error == pytest.approx(expected, rel=1e-3) and found.tokens == 104 and "in pieces" in notices[0]


def test_another_depth(tiny, tmp_path):
    model = hf.CLIPTextModelWithProjection.from_pretrained(tiny.folder("clip"), num_hidden_layers=2)
    model.save_pretrained(tmp_path)
    sequences = [clip_vocabulary().wrapped("a fox")]
    with gathering() as notices:
        found = triptych.compare(tiny.folder("clip"), tmp_path, "a fox")
    expected = relative(states(tiny.model("clip"), sequences)[-1], states(model, sequences)[-1])
    assert found.blocks == pytest.approx([0, expected], rel=1e-3) and "3 blocks and the other 2" in notices[0]


@pytest.mark.parametrize(
    ("first", "second", "prompts", "words"),
    [
        ("clip", "qwen3", None, "two versions of one model"),  # of the same width
        ("t5", "t5", None, "no vocabulary"),
        ("clip", "clip", [], "no prompt"),
        ("clip", "clip", [3], "must be text"),
        ("clip", "clip", 3, "a list of texts"),
        ("clip", "clip", iter(str, None), "at most 10,000"),
    ],
)
def test_what_cannot_be_compared(tiny, first, second, prompts, words):
    with pytest.raises(TriptychError, match=words):
        triptych.compare(tiny.folder(first), tiny.folder(second), prompts)


def test_the_command(tiny, tmp_path, capsys):
    model = changed(tiny, "clip", other := tmp_path / "$a^$")  # which matplotlib would take for a formula
    sequences = list(map(clip_vocabulary().wrapped, PROMPTS))
    expected = relative(states(tiny.model("clip"), sequences)[-1], states(model, sequences)[-1])
    (tmp_path / "p.csv").write_text("id,caption\n" + "".join(f"1,{text}\n\n" for text in PROMPTS[1:]), "utf-8-sig")
    command = ["compare", tiny.folder("clip"), other, "--prompt", PROMPTS[0], "--prompts", tmp_path / "p.csv"]
    status, out, err = run_cli(capsys, *command, "--plot", tmp_path / "a.png")
    assert status == 0 and f"Output: error {100 * expected:.3g}%" in out and "3 prompts" in out, out + err
    assert len(re.findall(r"\n +\d +[\d.]+% #+", out)) == 3
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    for plot, words in (("a.png", "already exists"), ("a.docx", "png, svg, pdf")):
        status, out, err = run_cli(capsys, *command, "--plot", tmp_path / plot)
        assert status == 1 and words in err and not out


def test_convert_says_what_it_cost(tiny, vocabularies, tmp_path, capsys):
    file, tokenize = vocabularies["t5"]

    def convert(name, *options):
        status, out, err = run_cli(capsys, "convert", tiny.folder("t5"), tmp_path / name, *options)
        assert status == 0, err
        return out.splitlines()[-1]

    rounded = hf.T5EncoderModel.from_pretrained(tiny.folder("t5"))
    rounded.load_state_dict({key: tensor.bfloat16() for key, tensor in tiny.state("t5").items()})
    sequences = list(map(tokenize, measuring.PROMPTS))
    expected = relative(states(tiny.model("t5"), sequences)[-1], states(rounded, sequences)[-1])
    line = convert("a.safetensors", "--dtype", "bf16", "--tokenizer", file)
    assert float(re.search(r"error ([\d.]+)%", line)[1]) == pytest.approx(100 * expected, rel=0.01)
    assert convert("b.safetensors") == "Nothing was lost."
    assert "could not be measured" in convert("c.gguf") and (tmp_path / "c.gguf").exists()
    assert convert("d.gguf", "--no-measure").startswith("Wrote")
