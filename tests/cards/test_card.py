import dataclasses
import pickle

import pytest

from fxsize import Card
from fxsize.errors import OptionError
from fxsize.units import GIB


@pytest.mark.parametrize(
    ("given", "kept"),
    [((8, 6), (8, 6)), ([8, 6], (8, 6)), (8.6, (8, 6)), ("8.6", (8, 6)), (8.0, (8, 0)), (9, (9, 0)), (12.1, (12, 1))],
)
def test_capability_is_kept_as_a_tuple(given, kept):
    assert Card("mine", GIB, given).capability == kept


def test_a_card_is_a_frozen_value():
    card = Card("mine", 24e9, "8.6", context_bytes=0)
    assert (card.memory_bytes, card.context_bytes) == (24_000_000_000, 0) and type(card.memory_bytes) is int
    assert {pickle.loads(pickle.dumps(card))} == {card}
    assert dataclasses.replace(card, capability=9.0).capability == (9, 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        card.name = "yours"


@pytest.mark.parametrize("capability", [86, "sm_86", (8, 6, 0), ("8", "6"), (8, -1), 8.65, True, None, float("nan")])
def test_a_bad_capability(capability):
    with pytest.raises(OptionError, match=r"compute capability such as \(8, 6\)"):
        Card("mine", GIB, capability)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("", GIB, 8.0), "name must be some text"),
        (("mine", 24, 8.0), r"memory_bytes is in bytes, and 24 is less than 1 MiB. Write 24 GiB as 24 \* 2\*\*30"),
        (("mine", "24GB", 8.0), "memory_bytes must be a whole number of bytes"),
        (("mine", float("inf"), 8.0), "memory_bytes must be a whole number of bytes"),
        (("mine", GIB, 8.0, -1), "context_bytes must be a whole number of bytes"),
        (("mine", GIB, 8.0, GIB), r"context_bytes \(1.00 GiB\) must be less than memory_bytes"),
    ],
)
def test_bad_fields(arguments, message):
    with pytest.raises(OptionError, match=message):
        Card(*arguments)
