"""Textual inversion: `embedding:name` in a prompt, and the files behind it."""

import io
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Any

import torch

from ..errors import PromptError, check_pickles_are_safe, quoted
from ..walking import walk

KEYWORD = "embedding:"
MAX_BYTES = 256 << 20
MAX_USES = 256
_PARTS_BY_NAME = {"t5": "t5", "t5xxl": "t5", "llm": "llm", "llama": "llm"}  # T5-XXL and Llama have one width
_ENDINGS = (".safetensors", ".pt", ".bin")
_NAME = re.compile(r"[^\s<\[]{0,1024}")


@dataclass(frozen=True)
class Use:
    """One `embedding:name`. The path is None where there is no such file."""

    name: str
    path: Path | None
    as_text: bool = False


def _read(path: Path) -> Any:
    import safetensors.torch

    if path.stat().st_size > MAX_BYTES:
        raise ValueError("too large")
    data = path.read_bytes()
    with suppress(safetensors.SafetensorError):
        return safetensors.torch.load(data)
    check_pickles_are_safe(path.name, torch.__version__, PromptError)
    with torch.serialization.safe_globals([torch.nn.ParameterDict]):  # the first textual inversion code saved one
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)


def _named_vectors(content: Any) -> dict[str, torch.Tensor]:
    entries = content.items() if isinstance(content, dict) else ()
    return {
        name: value for name, value in entries if torch.is_tensor(value) and value.is_floating_point() and value.ndim
    }


def _pick(content: Any, key: str, part: str, width: int) -> torch.Tensor:
    """The file's tensor for one encoder, tried in ComfyUI's order. Where ComfyUI would take the first, we look on."""
    if isinstance(content, list):
        tensors = [tensor for entry in content for tensor in entry.values()]
        fitting = [tensor for tensor in tensors if tensor.shape[-1] == width] or tensors[:1]
        return torch.cat([tensor.reshape(-1, tensor.shape[-1]) for tensor in fitting])
    if "string_to_param" in content:
        held: Any = content["string_to_param"]
        # A ParameterDict from an old torch lacks what today's values() reads.
        return next(iter(getattr(held, "_parameters", held).values()))
    if key in content:
        return content[key]
    for ending in (".string_to_param.*", f".{key}"):
        if bundled := [content[name] for name in content if name.startswith("bundle_emb.") and name.endswith(ending)]:
            return torch.cat(bundled)
    named = _named_vectors(content)
    for name, vectors in named.items():
        if vectors.shape[-1] == width and _PARTS_BY_NAME.get(name, part) == part:
            return vectors
    first = next(iter(named.values()))
    return first[..., :1] if first.shape[-1] == width else first  # another encoder's vectors must not fit by chance


class Embeddings:
    """The embedding folders as one prompt sees them. Each file is read once."""

    def __init__(self, folders: Sequence[str | os.PathLike[str]]) -> None:
        self._roots = folders
        self._paths: dict[str, Path | None] = {}
        self._contents: dict[Path, Any] = {}

    @cached_property
    def _folders(self) -> dict[Path, list[str]]:
        return {folder: files for root in self._roots for folder, _, files in walk(root)}

    def bare_names(self, text: str) -> list[str]:
        """The tags that are an embedding's name without the keyword, which is how A1111 calls one."""
        stems = {
            os.path.splitext(name)[0] for files in self._folders.values() for name in files if name.endswith(_ENDINGS)
        }
        tags = (tag.strip(" \r(").split(":")[0].rstrip(")") for tag in re.split("[,\n]", text) if KEYWORD not in tag)
        return list(dict.fromkeys(tag for tag in tags if tag in stems))

    def find(self, name: str) -> Path | None:
        if name not in self._paths:
            relative = PureWindowsPath(name)  # knows both kinds of separator
            if relative.root or ".." in relative.parts:
                raise PromptError(
                    f"Use the name of a file in the embeddings folder. The embedding name {quoted(name)} points "
                    "outside it."
                )
            if len(self._paths) > MAX_USES:
                raise PromptError(f"The prompt names more embeddings than the limit of {MAX_USES}.")
            endings = ("", *_ENDINGS) if relative.parts and not relative.drive else ()
            tried = (folder / (relative.as_posix() + ending) for folder in self._folders for ending in endings)
            self._paths[name] = next(filter(os.path.isfile, tried), None)
        return self._paths[name]

    def _content(self, path: Path) -> Any:
        if path not in self._contents:
            self._contents[path] = _read(path)
        return self._contents[path]

    def vectors(self, path: Path, key: str, part: str, width: int) -> torch.Tensor:
        """[vectors, the file's width], which need not be the encoder's."""
        try:
            vectors = _pick(self._content(path), key, part, width).detach()
            if vectors.ndim not in (1, 2) or not vectors.numel() or not vectors.float().isfinite().all():
                raise ValueError("no finite vectors")
        except PromptError:
            raise
        except Exception as error:  # whatever else the file may hold
            raise PromptError(
                f"Download the embedding again, as a .safetensors file if there is one. The embedding {path.name} is "
                "damaged, is no embedding, or holds code, which is unsafe to open."
            ) from error
        return vectors.reshape(-1, vectors.shape[-1])

    def serves_several(self, path: Path) -> bool:
        """Whether the file holds vectors for more than one encoder."""
        with suppress(Exception):  # `vectors` names the fault
            return len({vectors.shape[-1] for vectors in _named_vectors(self._content(path)).values()}) > 1
        return False

    def _resolve(self, word: str) -> tuple[Use, str]:
        """The embedding at the start of a word, and the text after it, with ComfyUI's handling of commas."""
        rest = " ".join(word.removeprefix(KEYWORD).split())
        name = _NAME.findall(rest)[0]
        rest, bare = rest[len(name) :].removeprefix(" "), name.strip(",")
        if self.find(name) is None and bare != name:
            return Use(bare, self.find(bare)), f"{name[len(bare) :]} {rest}"
        return Use(name, self.find(name)), rest

    def split(self, text: str) -> Iterator[str | Use]:
        """ComfyUI sees the keyword only after white space. We also see it after a comma, if the file exists."""
        starts = [match.start() for match in re.finditer(rf"(?<![^\W_]){KEYWORD}", text)]
        cuts, in_name = [0], False
        for start, stop in zip(starts, [*starts[1:], len(text)], strict=False):
            word = text[start:stop]
            named = bool(word.removeprefix(KEYWORD).strip())
            expected = start == 0 or text[start - 1].isspace() or in_name
            use = self._resolve(word)[0] if named else Use("", None)
            cut = named and (expected or use.path is not None)
            in_name = cut and use.path is not None and len(word.split()) == 1
            if cut:
                cuts.append(start)
            else:
                yield Use(use.name, None, as_text=True)
        for index, (start, stop) in enumerate(zip(cuts, [*cuts[1:], len(text)], strict=True)):
            pieces = self._resolve(text[start:stop]) if index else (text[start:stop],)
            yield from (piece for piece in pieces if piece != "")
