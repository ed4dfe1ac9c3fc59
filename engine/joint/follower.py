"""A queued pass that runs in a thread of its own, but only while the running pass's thread waits for it."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import Context
from typing import Any

import torch

from ...errors import is_interrupt
from ...notices import gathering, log
from ..cache import Entries
from .threads import Team
from .time_limit import Progress

_current = threading.local()


class _GivenUp(BaseException):
    """Unwinds a follower's thread."""


def leave_rather_than_repeat(rows: int) -> None:
    """Give a follower up if a later pass, which would reuse these rows, costs less than computing them again now."""
    if hasattr(_current, "follower") and rows > _current.follower.cost_of_a_pass:
        raise _GivenUp


class Follower:
    def __init__(self, run: Callable[["Follower"], Entries], device: torch.device, cost_of_a_pass: float) -> None:
        self.cost_of_a_pass = cost_of_a_pass  # of fetching the weights, in rows of arithmetic
        self.progress = Progress()
        self.request: Any = None  # what it waits for
        self.result: Entries | None = None
        self._answer: Any = None
        self._is_given_up = False
        self._interrupt: BaseException | None = None
        self._its_turn, self._our_turn = threading.Semaphore(0), threading.Semaphore(0)
        # torch keeps these for each thread.
        api = getattr(torch, device.type) if device.type in ("cuda", "xpu") else None
        modes = [] if api is None else [api.device(device), api.stream(api.current_stream(device))]
        modes += [torch.inference_mode(torch.is_inference_mode_enabled()), torch.no_grad(), gathering(logged=False)]
        self._thread = threading.Thread(target=Context().run, args=(self._main, run, modes), daemon=True)

    def _main(self, run: Callable[["Follower"], Entries], modes: list[Any]) -> None:
        _current.follower = self
        try:
            self._its_turn.acquire()
            self._team = Team()
            with ExitStack() as stack:
                for mode in modes:
                    stack.enter_context(mode)
                self.result = run(self)
        except _GivenUp:
            pass
        except BaseException as error:
            if is_interrupt(error):
                self._interrupt = error
            log.debug("Triptych: a queued prompt is left to its own job.", exc_info=True)
        finally:
            self.request = None
            self._our_turn.release()

    def wait_for(self, request: Any) -> Any:
        """In the follower's thread: let the others go on until this request is answered."""
        if not self._is_given_up:
            self.request = request
            self._our_turn.release()
            self._its_turn.acquire()
        if self._is_given_up:
            raise _GivenUp
        self._team.size_for(request.rows)
        answer, self._answer = self._answer, None
        return answer

    def _let_run(self) -> None:
        self._its_turn.release()
        self._our_turn.acquire()

    def go_on(self, answer: Any = None) -> None:
        """Start it, or answer its request, and return when it has another or has ended."""
        if self._thread.ident is None:
            self._thread.start()
        random_state, self._answer = torch.get_rng_state(), answer
        self._let_run()
        if not torch.equal(random_state, torch.get_rng_state()):  # its result is not that of its key alone
            self.give_up()
            torch.set_rng_state(random_state)
        if self._interrupt is not None:
            raise self._interrupt

    def give_up(self) -> None:
        self._is_given_up = True
        if self.request is not None:
            self._let_run()
        self.result = None
