"""A model of what routers make of an engine's announcements. It fails on whatever llm-d's indexer would get wrong."""

import json
from itertools import takewhile

from kvlift.core.residency import BELOW_RAM, IN_RAM


def describer(names):
    """Describes the chunks of a prefix that has these names, for a model whose group 0 is full attention."""

    def describe(group_id, chunk):
        # A window's blocks follow others of the same chunk, which routers know from full attention.
        parent = names[chunk] if group_id else [None, *names][chunk]
        return json.dumps([names[chunk], parent]).encode()

    return describe


class Router:
    def __init__(self):
        self.held = set()
        """Each as a group, a name and a medium."""

    def hear(self, announcements):
        for is_stored, medium, group_id, descriptions in announcements:
            chunks = [*map(json.loads, descriptions)]
            for index, (name, parent) in enumerate(chunks):
                entry = (group_id, name, medium)
                if not is_stored:
                    assert entry in self.held, "a removal without a store"
                    self.held.remove(entry)
                    continue
                assert entry not in self.held, "a second store would need a second removal"
                assert parent is None or {(0, parent, IN_RAM), (0, parent, BELOW_RAM)} & self.held, "an unknown parent"
                assert not index or parent == chunks[index - 1][0], "one event's blocks must be consecutive"
                self.held.add(entry)

    def match(self, names):
        """As Dynamo does: the leading chunks in RAM, and those with the ones below RAM that follow."""
        in_ram = len([*takewhile(lambda name: (0, name, IN_RAM) in self.held, names)])
        below_ram = len([*takewhile(lambda name: (0, name, BELOW_RAM) in self.held, names[in_ram:])])
        return in_ram, in_ram + below_ram
