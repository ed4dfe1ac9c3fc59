"""Language models as users have them, with no config.json, and from the library. Both against stock."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import random_files
import triptych
from comfy_host import our_clip, run
from support.checks import assert_close
from support.parity import WEIGHTED, assert_same, both, compare, encode
from support.shallow import FILES
from support.sparse import save_hollow
from support.stock import shared_stock
from support.targets import CASES, briefly_padded, label
from triptych import TriptychError
from triptych.configs.known_models import KNOWN

STOCK_CONFIGS = {
    "Llama-3.1-8B": "Llama2Config",
    "LLaVA-Llama-3": "Llama2Config",
    "Qwen2.5-VL-7B": "Qwen25_7BVLI_Config",
    "Qwen3-0.6B": "Qwen3_06BConfig",
    "Qwen3-4B": "Qwen3_4BConfig",
    "Qwen3-8B": "Qwen3_8BConfig",
    "Qwen3-VL-4B": "Qwen3VL_4BConfig",
}
LLM_CASES = [(target, files) for target, files in CASES if FILES[files[-1]][0] in STOCK_CONFIGS]
LLM_CASES += [("flux2_klein", ["qwen3_8b"])]


@pytest.mark.parametrize("name", STOCK_CONFIGS)
def test_a_full_size_file_with_no_config_gets_stocks_settings(new_comfy, tmp_path, name):
    from comfy.text_encoders import llama

    tower = ["model.visual.deepstack_merger_list.0.norm.weight"] if name == "Qwen3-VL-4B" else []
    encoder = triptych.load(save_hollow(tmp_path / "a.safetensors", random_files.architecture(name), tower))
    ours, stock = encoder.architecture, getattr(llama, STOCK_CONFIGS[name])()
    assert encoder.name == name
    assert (ours.depth, ours.ffn, ours.head_size) == (stock.num_hidden_layers, stock.intermediate_size, stock.head_dim)
    assert (ours.heads, ours.kv_heads) == (stock.num_attention_heads, stock.num_key_value_heads)
    assert (ours.rope_theta, ours.eps, ours.activation) == (stock.rope_theta, stock.rms_norm_eps, stock.mlp_activation)


@pytest.mark.parametrize(("target", "files"), LLM_CASES, ids=label)
def test_a_target_on_a_file_with_no_config(new_comfy, shallow, target, files):
    """A file with no config is known by its sizes, so KNOWN gets the thin ones here. The test above has the real."""
    *others, key = files
    stock, model, known = both(shallow, target, files)[1], shallow.model(key), KNOWN[FILES[key][0]]
    thin = replace(known, ffn=model.ffn, config=known.config | {"num_attention_heads": model.heads})
    with mock.patch.dict(KNOWN, {known.name: thin}):
        ours = our_clip(target, *map(shallow.name, others), shallow.without_config(key))
    compare((ours, stock), lambda clip: encode(briefly_padded(clip, target), "a red fox"))


@pytest.mark.parametrize(
    ("target", "key"), [("flux2_klein", "qwen3_deep"), ("anima", "qwen3_06b"), ("krea2", "qwen3_vl")]
)
def test_from_the_library(new_comfy, shallow, target, key):
    import comfy.text_encoders.anima

    vocabulary = Path(comfy.text_encoders.anima.__file__).with_name("qwen25_tokenizer")
    out = triptych.combine(target, triptych.load(shallow.path(key), tokenizer=vocabulary)).encode(WEIGHTED)
    ((cond, extras),) = encode(both(shallow, target, [key])[1], WEIGHTED)
    assert_close(out.cond, cond)
    assert out.pooled is extras.pop("pooled_output") is None and out.extras.keys() == extras.keys()
    for name, tensor in extras.items():
        assert out.extras[name].dtype == tensor.dtype
        assert_close(out.extras[name], tensor)


@pytest.mark.parametrize("scaling", [{"rope_type": "yarn", "factor": 4.0}, {"type": "dynamic", "factor": 2.0}])
def test_a_rope_scaling_that_stock_ignores_and_another_models_vocabulary(new_comfy, shallow, scaling):
    from tokenizers import Tokenizer, models

    name = shallow.without_config("qwen3_06b")
    folder = (shallow.folder("text_encoders") / name).parent
    expected = encode(shared_stock("anima", shallow.name("qwen3_06b")))
    try:
        words = {f"word{n}": n for n in range(151_700)}  # as many as Qwen has
        Tokenizer(models.WordLevel(words, unk_token="word0")).save(str(folder / "tokenizer.json"))
        assert_same(encode(our_clip("anima", name)), expected)
        (folder / "tokenizer.json").unlink()
        config = json.loads(shallow.path("qwen3_06b").with_name("config.json").read_bytes())
        (folder / "config.json").write_text(json.dumps(config | {"rope_scaling": scaling, "rope_parameters": None}))
        conditioning, report = run("TriptychEncode", clip=our_clip("anima", name), text=WEIGHTED)
        assert_same(conditioning, encode(shared_stock("anima", shallow.name("qwen3_06b")), WEIGHTED))
        assert "state a rope scaling. ComfyUI does not read that" in report
        with pytest.raises(TriptychError, match="rope scaling of type"):
            encode(our_clip("raw", name))
    finally:
        for file in ("tokenizer.json", "config.json"):
            (folder / file).unlink(missing_ok=True)
