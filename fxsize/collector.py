"""Pausing Python's cycle collector.

Its timing would decide when some tensors are freed, and with torch loaded a full pass takes as long as a small budget.
"""

import contextlib
import gc
import threading


class _CollectorPause(contextlib.ContextDecorator):
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._was_enabled = False

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._was_enabled = gc.isenabled()
                gc.disable()
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._was_enabled:
                gc.enable()


collector_paused = _CollectorPause()
