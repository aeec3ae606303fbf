"""Ctrl-C, SIGTERM and the time limit ask long work to save and stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass
class Stop:
    deadline: float = float("inf")  # as time.time() counts
    signalled: bool = False

    def is_due(self) -> bool:
        return self.signalled or time.time() > self.deadline

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Inside this block a signal only sets a flag, which the work must poll."""

        def note(*_: object) -> None:
            self.signalled = True

        may_listen = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, note) for number in SIGNALS if may_listen}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
