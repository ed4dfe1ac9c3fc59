"""What a family of encoders tells the shared code. Each family has a file; families.py lists them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from ...tokenizers.vocabulary import Vocabulary
from ..architecture import Architecture, Parameter
from .layouts import Layout

if TYPE_CHECKING:
    from .layers import Model

Config = dict[str, Any]  # in the words of a config.json


class Family(ABC):
    name: str
    model: type["Model"]  # its forward pass
    titles: Mapping[str, str]  # for messages, by kind
    kind_by_flag: Mapping[str, str] = {}  # its variants; the first flag that a model has counts

    # Tensors
    parameters: tuple[Parameter, ...]  # the token embeddings come first, and the final norm is the last norm
    one_of: tuple[str, ...] = ()  # a model has exactly one of these flags; a file that shows none lacks the first
    layouts: tuple[Layout, ...]  # where marks overlap, a tensor belongs to the first layout that claims it

    # Settings
    model_types: tuple[str, ...]  # that a config.json may state
    default_eps: float
    gguf_epsilon: str = "attention.layer_norm_epsilon"

    # Behaviour
    causal: bool = True
    last_state_is_normed: bool = True  # the last of transformers' hidden_states
    stock_applies_scales: bool = True  # ComfyUI's own loaders, on a scaled-fp8 file

    # Vocabulary
    vocabulary_files: tuple[str, ...] = ("tokenizer.json", "vocab.json")  # in a model's folder, the best first
    vocabulary_tensor: str = "tokenizer_json"  # inside a model's file

    def __repr__(self) -> str:
        return self.name

    @abstractmethod
    def part(self, architecture: Architecture) -> str: ...

    @abstractmethod
    def default_activation(self, measured: Architecture) -> str: ...

    @abstractmethod
    def to_config(self, architecture: Architecture) -> Config:
        """A config.json for transformers, from which the same architecture is settled again."""

    def gguf_name(self, architecture: Architecture) -> str:
        return architecture.kind

    def stated_flags(self, keys: Collection[str], config: Config) -> set[str]:
        """Flags that no parameter shows, from all of the file's keys and from its config."""
        return set()

    def stray_key(self, keys: Collection[str]) -> str | None:
        """Of the unused keys under the encoder's prefix, one that shows a model which only looks like this family."""
        return None

    def full_depth(self, measured: Architecture) -> int:
        """More than the file's own, if it is a known model that was saved without blocks which it seldom needs."""
        return measured.depth

    def optional_tensors(self, measured: Architecture) -> list[str]:
        """What the file lacks that only some targets need."""
        return []

    def complete_config(self, measured: Architecture, config: Config, label: str) -> Config:
        """The config, with what it must hold and the shapes cannot show."""
        return config

    def settle(self, architecture: Architecture, config: Config) -> Architecture:
        """The family's own settings, after the common ones. It raises ValueError for one that cannot be run."""
        return architecture

    def fixed_vocabulary(self, architecture: Architecture) -> Vocabulary | None:
        """The vocabulary that ComfyUI uses for this model whatever lies beside it."""
        return None

    def usual_vocabulary(self, architecture: Architecture) -> Vocabulary | None:
        """The vocabulary to use when no other is found."""
        return None

    def vocabulary_maker(self, architecture: Architecture) -> str | None:
        """A hub id that has the vocabulary."""
        return None

    def adapt_vocabulary(self, architecture: Architecture, vocabulary: Vocabulary) -> Vocabulary:
        return vocabulary

    def vocabulary_is_implied(self, architecture: Architecture, vocabulary: Vocabulary, container: str) -> bool:
        """Whether a file in this container is read rightly with no vocabulary in it."""
        return False
