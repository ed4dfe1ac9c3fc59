"""Tied token tables, DistillT5, unused weights, resized tables and GmP, each against its own model."""

import copy
import json
import shutil
from functools import cache

import open_clip
import pytest
import torch
import transformers as hf
from safetensors.torch import save_file, save_model

import triptych
from support.checks import assert_close, padded_batch, run_cli
from support.hf_names import renamed
from support.other_makers import DistillT5, as_gmp
from support.shallow import randn
from support.tiny import randomise, reference
from triptych import TriptychError

IDS, MASK = padded_batch()
distill_t5 = cache(DistillT5)


def saved(folder, state, name="a.safetensors"):
    save_file({key: tensor.clone() for key, tensor in state.items()}, folder / name)
    return folder / name


def assert_runs_as(path, expected, capsys, containers=("safetensors",)):
    """With no notice, and also after it was converted."""
    status, out, _ = run_cli(capsys, "inspect", path)
    assert status == 0 and "Notice" not in out, out
    copies = [path.with_name(f"copy.{container}") for container in containers]
    for one in copies:
        status, _, errors = run_cli(capsys, "convert", path, one, "--dtype", "fp32")
        assert status == 0, errors
    for one in (path, *copies):
        encoder = triptych.load(one)
        assert encoder.checkpoint.notices == []
        assert_close(encoder.hidden_states(IDS, MASK)[MASK == 1], expected[MASK == 1])


@pytest.mark.parametrize("model", ["t5", "umt5"])
@pytest.mark.parametrize("prefix", ["", "text_encoders.t5xxl.transformer."])
@pytest.mark.parametrize("table", ["encoder.embed_tokens", "decoder.embed_tokens"])
def test_t5s_table_under_another_name(tiny, tmp_path, capsys, model, prefix, table):
    state = renamed(tiny.state(model), {"encoder.embed_tokens": None, "shared": prefix + table, "": prefix})
    assert_runs_as(saved(tmp_path, state), reference(tiny.model(model), IDS, MASK), capsys)


def test_t5s_encoder_stack_saved_alone(tiny, tmp_path, capsys):
    model = tiny.model("t5")
    assert_runs_as(saved(tmp_path, model.encoder.state_dict()), reference(model, IDS, MASK), capsys)


@pytest.mark.parametrize("name", ["qwen3", "falcon_7b", "llava"])
def test_a_table_that_is_kept_as_the_output_layer(tiny, tmp_path, capsys, name):
    model, path = copy.deepcopy(tiny.model(name)), tmp_path / "a.safetensors"
    model.lm_head.weight = model.get_input_embeddings().weight
    config = json.loads(model.config.to_json_string())

    def state_ties(is_tied):
        for part in (config, config.get("text_config", {})):
            part["tie_word_embeddings"] = is_tied
        (tmp_path / "config.json").write_text(json.dumps(config))

    state_ties(False)
    save_model(model, path)  # it keeps the name that sorts first, and notes the other
    assert_runs_as(path, reference(model, IDS, MASK), capsys)

    saved(tmp_path, {key: one for key, one in model.state_dict().items() if not ("embed" in key and len(one) == 300)})
    with pytest.raises(TriptychError, match="lacks tensors"):  # nothing shows that it is the table
        triptych.load(path)
    state_ties(True)
    assert_runs_as(path, reference(model, IDS, MASK), capsys, containers=())


@pytest.mark.parametrize("outer", ["encoder.", ""])
@pytest.mark.parametrize("without", ["embed_tokens", "shared"])
def test_distill_t5_stands_in_for_t5_xxl(shallow, tmp_path, outer, without):
    model = distill_t5()
    encoder, clip_l = triptych.load(saved(tmp_path, model.state(outer, without))), triptych.load(shallow.path("l"))
    ids = encoder.tokenize("a red fox")
    assert encoder.name == "DistillT5"
    flux, raw = triptych.combine("flux", clip_l, encoder).encode("a red fox"), triptych.combine("raw", encoder)
    assert flux.notices == []
    assert_close(flux.cond, model([ids + [0] * (256 - len(ids))]))
    assert_close(raw.encode("a red fox").cond, model([ids]))
    sd3 = triptych.combine("sd3", clip_l, encoder).encode("a red fox")
    assert_close(sd3.cond[:, 77:], model([ids + [0] * (77 - len(ids))]))


def test_distill_t5_keeps_its_projection_when_it_is_converted_or_compared(tmp_path, capsys):
    model = distill_t5()
    path = saved(tmp_path, model.state())
    assert_runs_as(path, model(IDS, MASK), capsys, ("safetensors", "gguf", "msgpack"))
    doubled = model.state() | {"final_projection.3.weight": 2 * model.final_projection[3].weight}
    assert triptych.compare(path, saved(tmp_path, doubled, "b.safetensors")).error == pytest.approx(1)
    with pytest.raises(TriptychError, match="do not mean the same"):
        triptych.compare(path, saved(tmp_path, model.encoder.state_dict(), "b.safetensors"))
    with pytest.raises(TriptychError, match=r"lacks tensors that it needs: final_projection\.3"):
        triptych.load(saved(tmp_path, renamed(model.state(), {"final_projection.3": None}), "b.safetensors"))


@pytest.mark.parametrize(
    ("model", "prefix", "key"),
    [
        ("t5", "t5_encoder.", "projection.weight"),  # as in RankGen
        ("t5", "", "encoder.block.1.layer.0.SelfAttention.q.bias"),
        ("t5", "", "encoder.block.0.layer.1.DenseReluDense.wi.weight"),
        ("t5", "text_encoders.t5xxl.transformer.", "text_encoders.t5xxl.transformer.adapter.weight"),
        ("clip", "", "text_model.encoder.layers.0.self_attn.q_proj.lora_A.weight"),
        ("clip", "", "text_projection.bias"),
        ("qwen3", "", "connector.0.weight"),
        ("qwen3", "", "model.embed_tokens.lora_embedding_A"),
    ],
)
def test_unused_weights_get_a_notice(tiny, tmp_path, capsys, model, prefix, key):
    shutil.copy(tiny.folder(model) / "config.json", tmp_path)
    path = saved(tmp_path, renamed(tiny.state(model), {"": prefix}) | {key: randn(512, 256)})
    (notice,) = triptych.load(path).checkpoint.notices
    assert f'left out: "{key}".' in notice and f"Notice: {notice}" in run_cli(capsys, "inspect", path)[1]
    if model == "clip":
        assert triptych.combine("raw", triptych.load(path)).encode("a fox").notices == [notice]


@pytest.mark.parametrize("model", ["clip_full", "t5_with_decoder", "llava", "qwen2_vl", "falcon_40b"])
def test_the_other_parts_of_a_whole_model_get_no_notice(tiny, model):
    assert triptych.load(tiny.folder(model)).checkpoint.notices == []


def _qwen3(folder, rows):
    """Qwen3-0.6B's width, with a vocabulary of its size in which a word is its id."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    sizes = {"hidden_size": 1024, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    config = hf.Qwen3Config(**sizes, vocab_size=1000, num_hidden_layers=1, rope_parameters={"rope_theta": 1e6})
    model = randomise(hf.Qwen3Model(config))
    table = model.embed_tokens.weight.to(torch.float8_e4m3fn).repeat(rows // 1000 + 1, 1)[:rows]
    model.embed_tokens.weight.copy_(table[:1000])
    config.vocab_size = 151_936  # as it was before the table was resized
    config.save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({str(n): n for n in range(151_669)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    return model, saved(folder, model.state_dict() | {"embed_tokens.weight": table})


@pytest.mark.parametrize("rows", [151_669, 151_650, 154_000])
def test_a_resized_table(tmp_path, rows):
    model, path = _qwen3(tmp_path, rows)
    encoder = triptych.load(path)
    assert encoder.name == "Qwen3-0.6B"
    anima = triptych.combine("anima", encoder)
    out = anima.encode("5 151649 7")
    assert not any("config.json" in notice for notice in out.notices)
    assert_close(out.cond, reference(model, torch.tensor([[5, 649, 7]])))
    if rows < 151_660:
        with pytest.raises(TriptychError, match="ids 0 to 151649, not 151660"):
            anima.encode("5 151660")


@pytest.mark.parametrize(
    ("model", "rows", "name"),
    [
        ("Qwen3-4B", 151_669, "Qwen3-4B"),
        ("Qwen2.5-VL-7B", 151_665, "Qwen2.5-VL-7B"),
        ("Llama-3.1-8B", 128_258, "Llama-3.1-8B"),
        ("T5-XXL", 32_100, "T5-XXL"),
        ("UMT5-XXL", 256_300, "UMT5-XXL"),
        ("Llama-3.1-8B", 128_320, "LLaVA-Llama-3"),
        ("Llama-3.1-8B", 131_072, "Llama (width 4096, 131072 tokens)"),  # Mistral's vocabulary
        ("Qwen3-4B", 32_000, "Qwen3 (width 2560, 32000 tokens)"),
        ("T5-XXL", 32_000, "T5 (width 4096, 32000 tokens)"),
    ],
)
def test_which_tables_are_still_the_same_models(tmp_path, capsys, model, rows, name):
    import random_files
    from support.sparse import save_hollow

    path = save_hollow(tmp_path / "a.safetensors", random_files.architecture(model, depth=2, vocab=rows))
    status, out, _ = run_cli(capsys, "inspect", path)
    assert f"\n{name} (" in out and ("Fits: raw" in out) == ("tokens" in name)
    assert status == 0 or "tokens" in name


@pytest.mark.parametrize("positions", [77, 248])
def test_clip_in_its_gmp_form(tmp_path, capsys, positions):
    text = {"context_length": positions, "width": 64, "heads": 1, "layers": 2}
    model = randomise(open_clip.CLIP(64, {"layers": 1, "width": 64, "image_size": 16}, text, quick_gelu=True))
    x = model.token_embedding(IDS) + model.positional_embedding[:21]
    expected = model.ln_final(model.transformer(x, attn_mask=model.attn_mask[:21, :21]))
    state = as_gmp(model.state_dict(), ".mlp.")
    if positions > 77:  # Long-CLIP takes the rows from 20 on from its second table
        table = state["positional_embedding"]
        state |= {"positional_embedding_res": torch.cat([-table[:20], table[20:]])}
        state |= {"positional_embedding": torch.cat([table[:20], -table[20:]])}
    torch.save(state, tmp_path / "gmp.pt")
    assert_runs_as(tmp_path / "gmp.pt", expected, capsys)
    with pytest.raises(TriptychError, match=r"lacks tensors that it needs: \S+\.0\.mlp\.fc1\.weight"):
        triptych.load(saved(tmp_path, renamed(state, {"transformer.resblocks.0.mlp.c_fc.r": None})))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("weight_norm", [torch.nn.utils.weight_norm, torch.nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("name", ["clip", "t5"])
def test_torchs_weight_norm(tiny, tmp_path, capsys, name, weight_norm):
    model = copy.deepcopy(tiny.model(name))
    for layer in [module for module in model.modules() if type(module) is torch.nn.Linear]:
        weight_norm(layer)
    for key, parameter in model.named_parameters():
        if key.endswith(("weight_v", "original1")):
            parameter.data *= 3
    assert_runs_as(saved(tmp_path, model.state_dict()), reference(model, IDS, MASK), capsys)
