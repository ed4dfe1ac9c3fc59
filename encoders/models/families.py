"""The families that run on our own forward passes."""

from .clip import CLIP
from .falcon import FALCON
from .family import Family
from .llama import LLAMA
from .t5 import T5

FAMILIES: dict[str, Family] = {family.name: family for family in (CLIP, T5, LLAMA, FALCON)}
