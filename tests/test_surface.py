"""The public surface is pinned. A line of surface.txt is a promise: add to it, and never take one out."""

from pathlib import Path

from tests import surface

PINNED = set((Path(__file__).parent / "surface.txt").read_text().splitlines())


def test_nothing_that_was_released_has_changed():
    assert sorted(PINNED.difference(surface.lines())) == []


def test_nothing_has_become_public_by_accident():
    assert sorted(set(surface.lines()) - PINNED) == []
