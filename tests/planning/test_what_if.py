import csv
import json
from xml.etree import ElementTree

import pytest
from torch import nn

import fxsize
from fxsize.results.schema import from_dict
from fxsize.units import GIB

CARD = fxsize.Card("=<small> & card", GIB, (8, 0), 0)
MODEL = nn.Sequential(nn.Linear(256, 1024), nn.BatchNorm1d(1024), nn.Linear(1024, 256))


@pytest.fixture(scope="module")
def table():
    varied = {"batch_sizes": [1, 64, 100_000], "precisions": [None, "bf16-mixed"], "devices": [CARD, "cpu"]}
    return fxsize.what_if(MODEL, (8, 256), optimizer="sgd", **varied)


def test_each_row_is_a_budget(table):
    assert len(table.rows) == 12
    for row in table.rows[1::3]:
        options = {"device": "cpu" if row.device == "cpu" else CARD, "precision": row.precision, "optimizer": "sgd"}
        assert row.budget == fxsize.budget(MODEL, (64, 256), **options)


def test_a_configuration_that_fails_is_reported_in_its_row(table):
    assert table.rows[0].budget is None and "more than 1 value per channel" in table.rows[0].error
    assert "Failures" in str(table) and "12 configurations" in str(table)


def test_lists_that_are_left_out_take_the_jobs_own_value():
    (row,) = fxsize.what_if(MODEL, (8, 256), device="t4", precisions="fp16").rows
    assert (row.device, row.precision, row.batch_size) == ("t4", "fp16", 8)


def test_formats(table, tmp_path):
    for suffix in ("csv", "json", "svg"):
        table.export(tmp_path / f"table.{suffix}")
    assert from_dict(json.loads((tmp_path / "table.json").read_text())) == table
    lines = list(csv.DictReader((tmp_path / "table.csv").read_text("utf-8-sig").splitlines()))
    assert lines[2]["device"] == "'" + CARD.name and lines[2]["fits"] == "False"
    assert int(lines[1]["peak_bytes"]) == table.rows[1].budget.peak_bytes
    texts = [text.text for text in ElementTree.parse(tmp_path / "table.svg").findall("{*}text")]
    assert f"{CARD.name} (1.00 GiB usable)" in texts
    assert texts.count("×") == sum(row.budget.fits is False for row in table.rows if row.budget) > 0


def test_png(table, tmp_path):
    pytest.importorskip("pygraphviz")
    table.export(tmp_path / "table.png")
    assert (tmp_path / "table.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_sizes": []}, "batch_sizes is empty"),
        ({"batch_sizes": [8, 0]}, "Each of batch_sizes must be a whole number"),
        ({"batch_size": [8]}, "Did you mean 'batch_sizes'"),
        ({"precisions": ["fp32", "int4"]}, "Unknown precision 'int4'"),
        ({"devices": ["t4", "h1000"]}, "Unknown card"),
        ({"devices": ["t4"], "device": "l4"}, "Give device or devices, not both"),
        ({"batch_sizes": [1]}, "more than 1 value per channel"),
        ({"optimizer": "adamz"}, "Unknown optimizer"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(fxsize.FxsizeError, match=message):
        fxsize.what_if(MODEL, (8, 256), **options)
