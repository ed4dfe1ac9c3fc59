"""A least-recently-used cache in RAM, with a cap on its bytes."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any


class LRU:
    def __init__(self, cap: Callable[[], int]) -> None:
        self.cap = cap
        self.size = 0
        self._held: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()  # each value with its size
        self._lock = threading.RLock()

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if key not in self._held:
                return None
            self._held.move_to_end(key)
            return self._held[key][0]

    def items(self) -> list[tuple[Hashable, Any]]:
        with self._lock:
            return [(key, value) for key, (value, _) in self._held.items()]

    def put(self, key: Hashable, value: Any, size: int) -> None:
        cap = self.cap()
        with self._lock:
            self.remove(key)
            if size <= cap:
                self._held[key] = value, size
                self.size += size
            while self.size > cap:
                self.remove(next(iter(self._held)))

    def remove(self, key: Hashable) -> None:
        with self._lock:
            _, size = self._held.pop(key, (None, 0))
            self.size -= size

    def clear(self) -> None:
        with self._lock:
            self._held.clear()
            self.size = 0
