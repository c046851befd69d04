"""Finding the line of the user's code behind a call or an error."""

import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType

_PLUMBING = frozenset({"torch", "fxsize", *sys.stdlib_module_names})
_WHILE = re.compile(r"\s*while\b")
_INSTALLED = tuple({sysconfig.get_path("purelib"), sysconfig.get_path("platlib")})


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def is_installed(frame: FrameType) -> bool:
    """Whether the frame belongs to a library, as opposed to the user's own files."""
    return frame.f_code.co_filename.startswith(_INSTALLED) or package_of(frame) in _PLUMBING


def _first_outside(frames: Iterable[tuple[FrameType, int]]) -> tuple[FrameType, int] | None:
    return next(((frame, line) for frame, line in frames if package_of(frame) not in _PLUMBING), None)


def _format(frame: FrameType, line: int) -> str:
    path = frame.f_code.co_filename
    for root in (*_INSTALLED, os.getcwd()):
        if path.startswith(root + os.sep):
            return f"{path[len(root) + 1 :]}:{line}"
    return f"{path}:{line}"


def current_location() -> str | None:
    """The "file:line" of this thread's innermost frame that is neither torch's nor ours."""
    found = _first_outside(traceback.walk_stack(sys._getframe()))
    return _format(*found) if found else None


def in_while_loop() -> bool:
    """Whether any of the user's running functions has a `while` at or above its present line."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if package_of(frame) not in _PLUMBING:
            source = linecache.getlines(frame.f_code.co_filename)[frame.f_code.co_firstlineno - 1 : line]
            if not source or any(_WHILE.match(text) for text in source):  # without its source, assume so
                return True
    return False


def error_location(error: BaseException) -> tuple[str, str] | None:
    """The "file:line" and the text of the innermost line in the traceback that is neither torch's nor ours."""
    found = _first_outside(reversed(list(traceback.walk_tb(error.__traceback__))))
    if found is None:
        return None
    frame, line = found
    return _format(frame, line), traceback.FrameSummary(frame.f_code.co_filename, line, "").line or ""
