"""Figures from stock ComfyUI, for the tests that run without it. tests/host/test_tokens.py makes and checks them."""

from pathlib import Path

RECORDED = Path(__file__).parent.parent / "data" / "stock.json"


def sample(tensor):
    flat = tensor.flatten()
    return [round(value, 6) for value in flat[flat != 0][:: max(1, int(flat.count_nonzero()) // 47)].tolist()]
