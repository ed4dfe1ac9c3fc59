"""Where a vocabulary is found."""

import json
import shutil
import sys

import gguf
import pytest
import sentencepiece
import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

import triptych
from support import ggufs, llama_cpp, tiny_vocabularies
from triptych.tokenizers import formats, gguf_vocabulary
from triptych.tokenizers.shipped import DATA
from triptych.tokenizers.spiece import SpieceModel
from triptych.weights.containers import gguf_file
from triptych.weights.containers.opening import open_container

TEXT = "Ein roter Fuchs  läuft, 狐 ﬁn 12345 it's\n\nso"


@pytest.fixture(scope="module")
def spiece():
    model = tiny_vocabularies.spiece(byte_fallback=True)
    return model, sentencepiece.SentencePieceProcessor(model_proto=model).encode(TEXT) + [1]


@pytest.mark.parametrize("place", ["spiece.model", "umt5.spiece.model", "google/umt5-xxl/spiece.model", "embedded"])
def test_in_or_beside_the_file(tiny, tmp_path, spiece, place):
    state = tiny.state("umt5")
    if place == "embedded":
        state = {f"text_encoders.umt5xxl.transformer.{key}": tensor for key, tensor in state.items()}
        state["text_encoders.spiece_model"] = torch.tensor(list(spiece[0]), dtype=torch.uint8)
    (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / place).write_bytes(spiece[0])
    save_file(state, tmp_path / "umt5.safetensors")
    encoder = triptych.load(tmp_path / "umt5.safetensors")
    assert encoder.tokenize(TEXT) == spiece[1]
    (converted,) = encoder.save(tmp_path / "elsewhere" / "a.gguf")
    assert len(gguf.GGUFReader(converted).fields["tokenizer.ggml.tokens"].data) > 256
    assert triptych.load(converted).tokenize(TEXT) == spiece[1]


def test_another_models_vocabulary_is_not_taken(tiny, tmp_path):
    shutil.copy(tiny.folder("umt5") / "model.safetensors", tmp_path / "umt5.safetensors")
    shutil.copy(DATA / "spiece.model", tmp_path)
    with pytest.raises(triptych.TriptychError, match=r"spiece.model as .*umt5.spiece.model.*no vocabulary"):
        triptych.load(tmp_path / "umt5.safetensors").tokenize("a")
    with pytest.raises(triptych.TriptychError, match="32000 tokens, but the model has only 300"):
        triptych.load(tmp_path / "umt5.safetensors", tokenizer=tmp_path / "spiece.model").tokenize("a")


def test_a_dict_from_a_config_file_describes_an_encoder(tiny, tmp_path, spiece):
    (tmp_path / "words.model").write_bytes(spiece[0])
    described = {
        "source": str(tiny.base),
        "subfolder": tiny.folder("mt5").name,
        "tokenizer": str(tmp_path / "words.model"),
    }
    assert triptych.load(**json.loads(json.dumps(described))).tokenize(TEXT) == spiece[1]


def test_byte_pairs_from_gguf_metadata(tmp_path):
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with open(hf_hub_download(repo, "tokenizer.json"), encoding="utf-8") as file:
        data = json.load(file)
    special = {token["content"] for token in data["added_tokens"]}
    tokens = sorted(data["model"]["vocab"], key=data["model"]["vocab"].get)

    def describe(writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(tokens)
        writer.add_token_types([3 if token in special else 1 for token in tokens])
        writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in data["model"]["merges"]])

    metadata = open_container(ggufs.write(tmp_path / "a.gguf", "llama", {}, describe)).contents.metadata
    text = f"<|im_start|>{TEXT}"
    assert formats.from_gguf(metadata, "a").wrapped(text) == hf.AutoTokenizer.from_pretrained(repo)(text).input_ids


def through_gguf(vocabulary, path):
    gguf_file.write(path, [], {"general.architecture": "t5encoder", **formats.to_gguf(vocabulary)})
    return open_container(path).contents.metadata


@pytest.mark.parametrize("kind", ["t5", "unigram", "bpe"])
def test_sentencepiece_goes_through_gguf_with_no_protobuf(tmp_path, monkeypatch, kind):
    """So no version of it can be the wrong one."""
    for name in ("google.protobuf", "sentencepiece.sentencepiece_model_pb2"):
        monkeypatch.setitem(sys.modules, name, None)
    own = {"model_type": kind, "byte_fallback": True, "add_dummy_prefix": False, "user_defined_symbols": ["▁▁"]}
    model = (DATA / "spiece.model").read_bytes() if kind == "t5" else tiny_vocabularies.spiece(**own)
    metadata = through_gguf(formats.from_bytes(model, "a"), tmp_path / "a.gguf")
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(TEXT, add_eos=True)
    assert formats.from_gguf(metadata, "a").wrapped(TEXT) == expected
    rebuilt = sentencepiece.SentencePieceProcessor(model_proto=gguf_vocabulary.sentencepiece_model(metadata))
    assert rebuilt.encode(TEXT, add_eos=True) == expected


def protobuf_reader():
    try:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto
    except Exception as error:  # it needs a protobuf as new as the one that generated it
        pytest.skip(f"sentencepiece's own reader does not load: {error}")
    return ModelProto


def test_our_reading_of_a_sentencepiece_model_is_protobufs():
    data = (DATA / "spiece.model").read_bytes()
    theirs = protobuf_reader().FromString(data)
    ours = SpieceModel.parse(data)
    assert ours.pieces == [(piece.piece, piece.score, piece.type) for piece in theirs.pieces]
    assert ours.charsmap == theirs.normalizer_spec.precompiled_charsmap != b""


def test_llama_cpp_reads_a_t5_vocabulary_that_came_as_tokenizer_json(tmp_path):
    import random_files

    model = random_files.architecture("T5-XXL", depth=1, width=32, ffn=32, inner=64, heads=1)
    named = hf_hub_download("google/flan-t5-small", "tokenizer.json")
    encoder = triptych.load(random_files.write(tmp_path / "a.safetensors", model), tokenizer=named)
    (path,) = encoder.save(tmp_path / "a.gguf")
    expected = sentencepiece.SentencePieceProcessor(str(DATA / "spiece.model")).encode(TEXT)
    assert llama_cpp.encode(path, TEXT)[0].tolist() == [expected]


def test_a_whole_tokenizer_json_of_a_newer_form_is_not_blamed_on_the_download():
    """As one with merges in pairs is to tokenizers 0.19."""
    whole = json.loads(tiny_vocabularies.byte_pairs().to_str())
    whole["model"]["merges"] = [{"left": "a", "right": "b"}]
    with pytest.raises(triptych.TriptychError, match="tokenizers .* cannot read.*--upgrade"):
        formats.from_bytes(json.dumps(whole).encode(), "a")
    with pytest.raises(triptych.TriptychError, match="Download it again"):
        formats.from_bytes(json.dumps(whole).encode()[:-9], "a")


def test_llama_cpp_reads_a_vocabulary_of_llama_2s_kind(tiny, tmp_path):
    ids = {"unk_id": 0, "bos_id": 1, "eos_id": 2, "pad_id": -1}
    model = tiny_vocabularies.spiece(model_type="bpe", byte_fallback=True, remove_extra_whitespaces=False, **ids)
    (tmp_path / "tokenizer.model").write_bytes(model)
    protobuf_reader()  # with which transformers converts it
    hf.LlamaTokenizer.from_pretrained(tmp_path, add_bos_token=True).backend_tokenizer.save(str(tmp_path / "t.json"))
    (path,) = triptych.load(tiny.folder("llama"), tokenizer=tmp_path / "t.json").save(tmp_path / "a.gguf")
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(TEXT, add_bos=True)
    assert llama_cpp.encode(path, TEXT)[0].tolist() == [expected]
