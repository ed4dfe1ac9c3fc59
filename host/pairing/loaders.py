"""Checks each kind of loader's files against its type and its diffusion models."""

from pathlib import Path

from ...configs.pairings import PAIRINGS
from ...errors import FinalError
from ...notices import notify
from ..graph import running_node
from ..hosted.clip import HostedCLIP
from ..hosted.model import HostedModel
from ..hosted.naming import encoders_in
from ..hosted.request import LoadRequest
from .checking import Chosen, check_against_models, misfit, running_uses
from .diffusion_files import needs

_OPTIONAL = ("byt5_small", "qwen3_2b", "qwen3_4b")  # of a model with several, the encoders that run for some prompts
# With so many files, stock builds one model whatever the type.
_ONLY_TYPE = {"SD3Tokenizer": (3, "sd3"), "HiDreamTokenizer": (4, "hidream")}


def chosen_by(request: LoadRequest) -> Chosen | None:
    """Describe the loader's files, or return None if one of them is a model that we have no name for."""
    files = [(file.label, titles) for file in request.files if (titles := encoders_in(file))]
    node = running_node().get("class_type", "")
    return Chosen(files, request.kind, node) if len(files) == len(request.files) else None


def _check_count(request: LoadRequest, tokenizer: str) -> None:
    """Refuse a type that Triptych Load CLIP would ignore. Stock's loaders for so many files ask for none."""
    count, only = _ONLY_TYPE.get(tokenizer, (0, ""))
    is_ignored = len(request.files) == count and request.kind not in (only, "stable_diffusion")
    if is_ignored and running_node().get("class_type") == "TriptychLoadCLIP":
        raise FinalError(
            f"Check the type, or set a file to none. Type {request.kind} does not take {count} encoders "
            f"({request.label}): only sd3 takes three, and only hidream four."
        )


def _check_checkpoint(hosted: HostedModel, tokenizer: str) -> None:
    """Check a checkpoint's CLIP against the diffusion models of other kinds that get its conditioning."""
    built = [one for one in needs(Path(hosted.request.files[0].path)) if one.tokenizer == tokenizer]
    if built:
        files = [(f"the CLIP of {hosted.request.label}", built[0].encoders)]
        check_against_models(Chosen(files, built[0].type, running_node().get("class_type", "")), built, running_uses())


def _lacks_an_encoder(hosted: HostedModel) -> bool:
    filled = {key.partition(".")[0] for key in hosted.skeleton.origins}
    encoders = [name for name, child in hosted.root.named_children() if hasattr(child, "process_tokens")]
    return any(name not in filled and name not in _OPTIONAL for name in encoders)


def check_hosted(clip: HostedCLIP) -> bool:
    """Raise or give notices for what the loader has built. Return whether its type and files were faulted."""
    hosted, tokenizer = clip.patcher.hosted, type(clip.tokenizer).__name__
    if hosted.request.kind == "checkpoint":
        _check_checkpoint(hosted, tokenizer)
        return False
    _check_count(hosted.request, tokenizer)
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


def explained(request: LoadRequest) -> str | None:
    """Return why stock's model could not be built from these files, if it is because they are the wrong ones."""
    if (chosen := chosen_by(request)) is None or (wrong_type := chosen.wrong_type()) is None:
        return None
    return next((misfit(chosen, use) for use in running_uses()), wrong_type)
