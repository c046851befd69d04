"""Running a job in a thread of its own.

Torch keeps grad mode, autocast, the default device and its mode stacks for each thread. A new thread starts clean
whatever the caller has entered, takes its changes with it, and cannot be hit by Ctrl-C halfway through a clean-up.
"""

import contextlib
import contextvars
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from fxsize.internals.modes import without_enclosing_modes
from fxsize.internals.switches import save_switches

T = TypeVar("T")

_POLL_SECONDS = 0.1  # a wait without a timeout cannot be interrupted on Windows
_GRACE_SECONDS = 10.0


class Cancelled(BaseException):
    """Ends a job whose caller was interrupted."""


class Worker(threading.Thread):
    cancelled = False


def run_isolated(job: Callable[[Worker], T]) -> T:
    """Run `job`, which should raise Cancelled soon after its worker's `cancelled` is set."""
    outcome: dict[str, Any] = {}
    finished = threading.Event()

    def work() -> None:
        try:
            outcome["value"] = job(worker)
        except BaseException as error:
            outcome["error"] = error
        finally:
            finished.set()

    worker = Worker(target=contextvars.copy_context().run, args=(work,), name="fxsize", daemon=True)
    restore_random_state, restore_switches = _save_random_state(), save_switches()
    try:
        worker.start()
        while not finished.wait(_POLL_SECONDS):
            pass
    finally:
        worker.cancelled = True
        if worker.ident is not None and finished.wait(_GRACE_SECONDS):
            worker.join()
        restore_random_state()
        restore_switches()
    if "error" in outcome:
        raise outcome.pop("error")
    return outcome.pop("value")


def _save_random_state() -> Callable[[], None]:
    """Python's and NumPy's generators are process-wide: rewinding them is safe only if no other thread may draw."""
    if any(not thread.daemon for thread in threading.enumerate() if thread is not threading.current_thread()):
        return lambda: None
    numpy_random = sys.modules.get("numpy.random")
    python_state = random.getstate()
    numpy_state = numpy_random and numpy_random.get_state()

    def restore() -> None:
        random.setstate(python_state)
        if numpy_random:
            numpy_random.set_state(numpy_state)

    return restore


@contextlib.contextmanager
def preserved_random_state(device: torch.device) -> Iterator[None]:
    """For a real run, which draws from the global generators."""
    restore, restore_switches = _save_random_state(), save_switches()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        restore()
        restore_switches()


@contextlib.contextmanager
def clean_thread_state() -> Iterator[None]:
    """For a real run, which stays in the caller's thread: leave no_grad, autocast and the default device behind."""
    enabled = {device_type: torch.is_autocast_enabled(device_type) for device_type in ("cpu", "cuda")}
    nesting = torch.autocast_increment_nesting()  # at zero, leaving autocast clears its cache
    try:
        for _ in range(nesting):
            torch.autocast_decrement_nesting()
        for device_type in enabled:
            torch.set_autocast_enabled(device_type, False)
        with without_enclosing_modes(), torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        for _ in range(nesting - 1):
            torch.autocast_increment_nesting()
        for device_type, was_enabled in enabled.items():
            torch.set_autocast_enabled(device_type, was_enabled)
