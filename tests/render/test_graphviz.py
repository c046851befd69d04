import os
import subprocess
import sys
from pathlib import Path

import pytest

from fxsize.render.graphviz import _without_fontconfig_messages

pytest.importorskip("pygraphviz")

DRAW = """
import dataclasses, sys
from fxsize.render.graphs.pictures import graph_png
from fxsize.render.timeline import timeline_png
from tests.render import records

for draw, result in ((graph_png, records.residual_net()), (timeline_png, records.budget())):
    first, second = (draw(dataclasses.replace(result, model_name=name)) for name in ("abc", "xyz"))
    assert first != second, f"the letters of {draw.__name__} are boxes"
assert not {"torch", "PIL", "matplotlib"} & set(sys.modules)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="hides the fonts through fontconfig")
@pytest.mark.parametrize("settings", ["<fontconfig></fontconfig>", None], ids=["no fonts", "no settings"])
def test_a_png_has_letters_and_stderr_stays_clean_with_no_program_font_or_torch(tmp_path, settings):
    if settings:
        (tmp_path / "fonts.conf").write_text(settings)
    environment = {**os.environ, "PATH": "", "FONTCONFIG_FILE": str(tmp_path / "fonts.conf")}
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", DRAW], env=environment, cwd=root, capture_output=True, text=True)
    assert (done.stderr, done.returncode) == ("", 0)


def test_only_fontconfig_is_kept_from_stderr(capfd):
    with _without_fontconfig_messages():
        os.write(2, b"Fontconfig warning: unknown element\nanother thread\n")
    os.write(2, b"later\n")
    assert capfd.readouterr().err == "another thread\nlater\n"
