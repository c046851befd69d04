"""The programs that read the exported files."""

import json
import shutil
import subprocess
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def graphviz(path):
    """The graph as the system's `dot` lays it out: its boxes and clusters, each with the text drawn, and its arrows."""
    if not shutil.which("dot"):
        pytest.skip("needs Graphviz's dot on PATH")
    done = subprocess.run(["dot", "-Tjson", path], capture_output=True, check=True)
    assert b"rror" not in done.stderr
    graph = json.loads(done.stdout)
    for item in graph["objects"]:
        item["lines"] = [step["text"].rstrip() for step in item["_ldraw_"] if step["op"] == "T"]
    by_id = {item["_gvid"]: item for item in graph["objects"]}
    boxes = [item for item in graph["objects"] if not item["name"].startswith("cluster")]
    clusters = [item for item in graph["objects"] if item["name"].startswith("cluster")]
    for cluster in clusters:
        cluster["boxes"] = [by_id[index] for index in cluster["nodes"]]
    return boxes, clusters, [(by_id[edge["tail"]], by_id[edge["head"]]) for edge in graph.get("edges", [])]


def mermaid(path):
    """The SVG that Mermaid draws, within its default limits."""
    if not shutil.which("node") or not (HERE.parent / "node_modules" / "mermaid").is_dir():
        pytest.skip("needs node, and Mermaid from: npm install --prefix tests")
    done = subprocess.run(["node", HERE / "draw_mermaid.mjs"], input=Path(path).read_bytes(), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-1000:]
    drawn = json.loads(done.stdout)
    assert drawn["warnings"] == []
    return ElementTree.fromstring(drawn["svg"])


def of_class(svg, name):
    return [element for element in svg.iter() if name in element.get("class", "").split()]


def squeezed(text):
    """Without the spaces that wrapping moves."""
    return "".join(text.replace("\u200b", "").split())


def text_of(element):
    return squeezed("".join("".join(text.itertext()) for text in element.findall(".//{*}text")))
