"""The public surface is pinned. A line of surface.txt is a promise: add to it, and never take one out."""

from tests.support import ROOT, surface

PINNED = set((ROOT / "tests/support/surface.txt").read_text().splitlines())


def test_nothing_that_was_released_has_changed():
    assert sorted(PINNED.difference(surface.lines())) == []


def test_nothing_has_become_public_by_accident():
    assert sorted(set(surface.lines()) - PINNED) == []
