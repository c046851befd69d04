"""The Graphviz that pygraphviz's wheels bundle, and the fonts that it finds."""

import contextlib
import functools
import os
import tempfile
import threading
from collections.abc import Iterator
from types import ModuleType

from fxsize.errors import MissingDependencyError

# A slim container has no font, and Cairo would draw boxes. GD has a small ASCII one built in.
FONTLESS_PNG = "png:gd"

_lock = threading.Lock()  # Graphviz keeps global state
_ASCII_SIGNS = str.maketrans({"·": "|", "×": "x", "…": "..."})
_STDERR = 2


@contextlib.contextmanager
def using_graphviz(picture: str, alternatives: str) -> Iterator[ModuleType]:
    """pygraphviz, for this thread alone. The arguments word the error where it is not installed."""
    try:
        import pygraphviz
    except ImportError as error:
        raise MissingDependencyError(
            f"{picture} needs pygraphviz. Install it with: pip install 'pygraphviz>=2' (on a platform without a "
            f"wheel, install Graphviz and its headers first). {alternatives} work without it."
        ) from error
    with _lock:
        has_fonts(pygraphviz)  # the first text that Graphviz measures starts Fontconfig
        yield pygraphviz


def in_ascii(text: str) -> str:
    return text.translate(_ASCII_SIGNS).encode("ascii", "replace").decode()


@functools.cache
def has_fonts(pygraphviz: ModuleType) -> bool:
    """Without a font every letter is the same box."""
    graph = pygraphviz.AGraph()
    narrow, wide = "i" * 20, "W" * 20
    graph.add_nodes_from((narrow, wide), fontname="Helvetica,Arial,sans-serif")
    with _without_fontconfig_messages():
        graph.layout(prog="dot")
    return graph.get_node(narrow).attr["width"] != graph.get_node(wide).attr["width"]


@contextlib.contextmanager
def _without_fontconfig_messages() -> Iterator[None]:
    """The bundled Fontconfig complains, from C, of a newer system's settings or of there being none.

    No option quiets it. Whatever else reaches stderr meanwhile, from another thread for one, is passed on afterwards.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # no stderr, or nowhere to keep it: the picture matters more
            real = stack.enter_context(open(os.dup(_STDERR), "wb"))
            held = stack.enter_context(tempfile.TemporaryFile())
            os.dup2(held.fileno(), _STDERR)

            @stack.callback
            def pass_on() -> None:
                os.dup2(real.fileno(), _STDERR)
                held.seek(0)
                real.writelines(line for line in held if not line.startswith(b"Fontconfig "))

        yield
