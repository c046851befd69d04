"""Finding the line of the user's code behind a call or an error."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType

_PLUMBING = frozenset({"torch", "fxsize", *sys.stdlib_module_names})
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


def calling_frame() -> FrameType | None:
    """The innermost frame of this thread that is neither torch's nor ours."""
    found = _first_outside(traceback.walk_stack(sys._getframe()))
    return found[0] if found else None


def current_location() -> str | None:
    frame = calling_frame()
    return _format(frame, frame.f_lineno) if frame else None


def error_location(error: BaseException) -> tuple[str, str] | None:
    """The "file:line" and the text of the innermost line in the traceback that is neither torch's nor ours."""
    found = _first_outside(reversed(list(traceback.walk_tb(error.__traceback__))))
    if found is None:
        return None
    frame, line = found
    return _format(frame, line), traceback.FrameSummary(frame.f_code.co_filename, line, "").line or ""
