"""Figures from stock ComfyUI, for the tests that run without it. host/native/test_tokens.py makes and checks them."""

from pathlib import Path

RECORDED = Path(__file__).parent.parent / "data" / "stock.json"


def sample(tensor):
    """Evenly spaced values of the rows that are not zeroed padding.

    Single zeros stay in, since rounding makes one on some processors, and that must not move the other places.
    """
    rows = tensor.flatten(0, -2)
    flat = rows[rows.any(dim=1)].flatten()
    return [round(value, 6) for value in flat[:: max(1, len(flat) // 151)].tolist()]
