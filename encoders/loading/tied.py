"""Token tables that a file keeps under another name. Of tensors that are tied together, most tools save only one."""

from collections.abc import Iterator

from ...errors import TriptychError
from ...weights.bundle import Bundle
from ...weights.sources import read_json
from ..models.config_json import first_of, text_config
from ..models.layouts import outwards

_T5_TABLES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "encoder.shared.weight")
# By a key that shows a model: the usual name of its table, and the names that always mean the same tensor.
_TABLES = {
    "encoder.block.0.layer.0.layer_norm.weight": ("shared.weight", _T5_TABLES),
    "layers.0.input_layernorm.weight": ("embed_tokens.weight", ()),
    "h.0.self_attention.dense.weight": ("word_embeddings.weight", ()),
}
_OUTPUT_LAYER = "lm_head.weight"
_MOST_MODELS = 16  # no real file has so many, and each costs a pass over the keys


def _is_tied_by_config(bundle: Bundle, key: str) -> bool:
    """Return whether this output layer is the token table. In many models it has that shape, but other values."""
    try:
        whole = read_json(bundle.path.with_name("config.json"))
    except TriptychError:
        return False
    config = {**whole, **text_config(whole)}
    shape = config.get("vocab_size"), first_of(config, "hidden_size", "d_model")
    return config.get("tie_word_embeddings") is True and bundle.tensors[key].shape == shape


def _other_keys(bundle: Bundle, prefix: str, usual: str, others: tuple[str, ...]) -> Iterator[str]:
    yield from (prefix + name for name in others)
    yield str(bundle.metadata.get(prefix + usual))  # safetensors' save_model notes there which one it kept
    if others:  # a wrapper around T5 may hold the table itself
        yield from (place + usual for place in outwards(prefix))
    if not any(key.endswith(usual) for key in bundle.tensors):  # or else these blocks are only a side part
        layers = (place + _OUTPUT_LAYER for place in outwards(prefix))
        yield from (key for key in layers if key in bundle.tensors and _is_tied_by_config(bundle, key))


def tied_tables(bundle: Bundle) -> dict[str, str]:
    """Map the usual key of each token table that the file lacks to the key under which it has that tensor."""
    found = {}
    for mark, (usual, others) in _TABLES.items():
        for prefix in [key.removesuffix(mark) for key in bundle.tensors if key.endswith(mark)][:_MOST_MODELS]:
            if prefix + usual not in bundle.tensors and prefix[-1:] in ("", "."):
                keys = _other_keys(bundle, prefix, usual, others)
                if key := next((key for key in keys if key in bundle.tensors), None):
                    found[prefix + usual] = key
    return found
