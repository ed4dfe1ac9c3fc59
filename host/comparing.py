"""What the Compare node does."""

from ..encoders.compare.measuring import compare
from ..encoders.compare.report import percent
from ..encoders.encoder import Encoder
from ..notices import gathering
from .actions import Shown, shown
from .runtime import host_runtime
from .ui import messages


def compare_encoders(reference: Encoder, other: Encoder, prompts: str) -> Shown:
    texts = [line for line in prompts.splitlines() if line.strip()]
    with gathering() as notices:
        comparison = compare(reference, other, texts or None, host_runtime())
    if any(comparison.blocks):
        bars = [{"value": error, "label": f"Block {n}: {percent(error)}"} for n, error in enumerate(comparison.blocks)]
        messages.show_chart(f"Error after each block, up to {percent(max(comparison.blocks))}", bars)
    return shown(comparison.lines(), str(comparison), notices=notices)
