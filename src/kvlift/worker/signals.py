"""Holding back Ctrl-C and SIGTERM for the moments that a call or a job is in the main thread's hands.

Their handlers raise wherever Python happens to be. Halfway through a call to the store, that would cost
the connection, and with it a private store and all that it holds.
"""

import threading
from importlib import import_module
from signal import SIGINT, SIGTERM
from typing import Any

# The functions behind `signal`'s, which spend ten times as long looking for an enum to return.
_signal = import_module("_signal")


class _DeferredSignals(threading.local):
    """A reentrant context. Signals that arrive within it are handled when the outermost one is left."""

    def __init__(self) -> None:
        self.depth = 0
        """Above 0 while this thread is inside a call of kvlift, as it is in a job's callback."""
        self._is_main_thread = threading.current_thread() is threading.main_thread()
        self._handlers: dict[int, Any] = {}
        self._arrived: dict[int, Any] = {}

    def __enter__(self) -> None:
        if self._is_main_thread and not self.depth:
            for number in (SIGINT, SIGTERM):
                handler = _signal.getsignal(number)
                if callable(handler):
                    self._handlers[number] = handler
                    _signal.signal(number, self._arrived.__setitem__)
        self.depth += 1

    def __exit__(self, *_: object) -> None:
        self.depth -= 1
        if self.depth or not self._handlers:
            return
        handlers = self._handlers
        self._handlers = {}
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        while self._arrived:
            number, frame = self._arrived.popitem()
            handlers[number](number, frame)


deferred_signals = _DeferredSignals()
