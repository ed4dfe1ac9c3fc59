"""What a streamed pass would ask of a GPU, counted on the meta device with the real ring of buffers."""

from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

META = torch.device("meta")


@dataclass(eq=False)
class Counts(TorchDispatchMode):
    products: int = 0
    kernels: int = 0  # the products too
    copies: int = 0  # to the device
    blocking_copies: int = 0

    def __post_init__(self):
        super().__init__()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        out = function(*args, **kwargs)
        first = out[0] if isinstance(out, tuple | list) else out
        if not torch.is_tensor(first) or not first.is_meta or "empty" in name:
            return out
        source = args[1] if name == "copy_" else args[0] if name in ("_to_copy", "to") else None
        if source is not None and not source.is_meta:
            self.copies += 1
            self.blocking_copies += not (kwargs.get("non_blocking") or any(one is True for one in args))
        else:
            self.kernels += not function.is_view and name != "_unsafe_view"
            self.products += name == "mm"
        return out


def simulated_feed():
    from triptych.engine.transfer import StreamedFeed

    stream = type("Stream", (), {"__getattr__": lambda self, name: lambda *_: self})()
    api = mock.Mock(Stream=lambda device: stream, current_stream=lambda device: stream, stream=nullcontext)
    return StreamedFeed(META, api=api)
