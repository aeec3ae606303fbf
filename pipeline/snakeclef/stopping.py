"""Ctrl-C, SIGTERM and the time limit ask long work to save and stop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass
class Stop:
    deadline: float = float("inf")  # as time.time() counts
    signalled: bool = False

    def is_due(self) -> bool:
        return self.signalled or time.time() > self.deadline

    def listening(self) -> AbstractContextManager[None]:
        """Inside this block a signal only sets a flag, which the work must poll."""
        return _handling(SIGNALS, lambda *_: setattr(self, "signalled", True))


def interrupting_on_sigterm() -> AbstractContextManager[None]:
    """Where there is nothing to save, SIGTERM unwinds as Ctrl-C does."""
    return _handling([signal.SIGTERM], signal.default_int_handler)


@contextmanager
def _handling(numbers: Sequence[int], handler: Callable[..., object]) -> Iterator[None]:
    may_listen = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if may_listen}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
