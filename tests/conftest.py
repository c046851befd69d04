import os
import re

import pytest

# Workers that each start a thread for every core slow one another down many times over.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

# No build of these may exist for the installed torch. CI has them, so there a missing one is a failure.
_VISION = ("torchvision", "timm")


@pytest.fixture(autouse=True)
def fixed_terminal_width(monkeypatch):
    """Printed results wrap to the terminal, and a test's words must not."""
    monkeypatch.setenv("COLUMNS", "100")


def _what_is_missing(error):
    """What this environment cannot have, if that is why a test raised `error`."""
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name in _VISION and not os.environ.get("CI"):
            return error.name
        if isinstance(error, AttributeError) and re.match(r"module 'torch.jit' has no .* '(script|trace)'", str(error)):
            return "the TorchScript compiler, which this torch has dropped"
        error = error.__cause__
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if missing := call.excinfo and _what_is_missing(call.excinfo.value):
        report.outcome, report.longrepr = "skipped", (str(item.path), 0, f"needs {missing}")
    return report
