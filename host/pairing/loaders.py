"""The checks, as each kind of loader makes them."""

from collections.abc import Mapping
from typing import Any

from ...configs.pairings import PAIRINGS
from ...encoders.encoder import Encoder
from ...errors import FinalError
from ...notices import notify
from .. import messages
from ..hosted.naming import encoders_in
from ..hosted.request import Request
from .checking import Chosen, check_against_models, running_uses

_OPTIONAL = ("byt5_small",)  # an encoder that runs only for some prompts
# Our own encoders' names, where the pairings have another.
_TITLES = {"Llama-3.1-8B": "Llama 3 8B", "LLaVA-Llama-3": "Llama 3 8B"}


def chosen_by(request: Request) -> Chosen | None:
    """None if one of the files is a model that we have no name for."""
    files = [(file.label, titles) for file in request.files if (titles := encoders_in(file))]
    node = messages.running_node().get("class_type", "")
    return Chosen(files, request.kind, node) if len(files) == len(request.files) else None


def _lacks_an_encoder(hosted: Any) -> bool:
    filled = {key.partition(".")[0] for key in hosted.skeleton.origins}
    encoders = [name for name, child in hosted.root.named_children() if hasattr(child, "process_tokens")]
    return any(name not in filled and name not in _OPTIONAL for name in encoders)


def check_hosted(clip: Any) -> bool:
    """Raise or give notices for what the loader has built. Returns whether its type and files were spoken of."""
    hosted, tokenizer = clip.patcher.hosted, type(clip.tokenizer).__name__
    chosen = chosen_by(hosted.request)
    if chosen is None or not any(one.tokenizer == tokenizer for one in PAIRINGS):  # a newer ComfyUI's own pairing
        return False
    built = [one for one in PAIRINGS if one.tokenizer == tokenizer and one.takes(chosen.encoders)]
    wrong_type, uses = chosen.wrong_type(), running_uses()
    if wrong_type and _lacks_an_encoder(hosted):
        raise FinalError(wrong_type)
    if built and uses:  # the model that gets the rows says more than the type
        check_against_models(chosen, built, uses)
    elif wrong_type:
        notify(wrong_type)
    return wrong_type is not None


def explained(request: Request) -> str | None:
    """Why stock's model could not be built from these files, if it is because they are the wrong ones."""
    if (chosen := chosen_by(request)) is None or (wrong_type := chosen.wrong_type()) is None:
        return None
    return next((chosen.wrong_for(use) for use in running_uses()), wrong_type)


def check_combined(target: str, encoders: Mapping[str, Encoder]) -> None:
    files = [(one.checkpoint.bundle.label, [_TITLES.get(one.name, one.name)]) for one in encoders.values()]
    chosen = Chosen(files, target, messages.running_node().get("class_type", ""))
    of_target = [one for one in PAIRINGS if one.target == target]
    built = [one for one in of_target if set(chosen.encoders) <= set(one.encoders)]
    if files and built:
        check_against_models(chosen, built, running_uses())
