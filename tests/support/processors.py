"""A processor's speeds without the clock: the tests say which kernels are quick. Their sums are still checked."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

from triptych.engine import kernel_choice


@contextmanager
def quickest_at(*names):
    """These kernels are quicker than float32, the first most of all. Every other one is slower."""

    def seconds_of(kernel, rows):
        order = [*names, "Float32"]
        return 2.0 ** (order.index(kernel.__name__) if kernel.__name__ in order else len(order))

    anew = cache(kernel_choice._quickest.__wrapped__)
    with mock.patch.multiple(kernel_choice, seconds_of=seconds_of, _quickest=anew):
        yield
