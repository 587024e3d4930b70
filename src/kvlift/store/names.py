"""What the spaces in a store's keys stand for: each one's model, and the namespaces that they belong to.

The disk keeps both, so that an engine which hits nothing after a restart can be compared with its earlier self.
"""

from collections import Counter
from collections.abc import Callable, Sequence, Set
from contextlib import suppress

import msgspec

from kvlift.core import namespaces
from kvlift.core.keys import SPACE_BYTES
from kvlift.core.namespaces import MAX_ALIASES
from kvlift.protocol import Fields, Spaces
from kvlift.tiers.tier import LocalTier
from kvlift.units import KIB
from kvlift.urls import without_secrets

MAX_MODELS = 1024
"""The most spaces that are known by name, once those with neither chunks nor a client are forgotten."""
MAX_NAME_BYTES = 200
MAX_NAMESPACES = 64
MAX_NAMESPACE_BYTES = 128 * KIB
KEPT_BYTES = 32 * KIB
"""Of aliases and namespaces, on disk. Beside the models' names, twice that fits in what a folder's quota sets aside."""

# A tier keeps one table, from spaces to models. Namespaces and aliases go in it as JSON, under what is no key's space.
_NAMESPACES_ENTRY = b""
_ALIASES_ENTRY = b"other names of the model "
"""The model's name follows."""


class RunNamespace(msgspec.Struct):
    """What all processes of one run of an engine have said of their keys. Its fields' names are stored."""

    spaces: Spaces
    fields: Fields


class NameRegistry:
    def __init__(self, tiers: Sequence[LocalTier], spaces_with_chunks: Callable[[], set[bytes]]) -> None:
        self.clients_by_run = Counter[str]()
        """The number of connected clients."""
        self._tiers = tiers
        self._spaces_with_chunks = spaces_with_chunks
        self._model_by_space: dict[bytes, str] = {}
        self._aliases_by_model: dict[str, list[str]] = {}
        """The latest model comes last, as does its latest alias."""
        self._namespace_by_run: dict[str, RunNamespace] = {}
        for tier in tiers:
            text = tier.model_names.get(_NAMESPACES_ENTRY, "")
            with suppress(msgspec.DecodeError, RecursionError):
                self._namespace_by_run |= msgspec.json.decode(text, type=dict[str, RunNamespace])

    @property
    def model_by_space(self) -> dict[bytes, str]:
        stored = {}
        for tier in self._tiers:
            for space, model in tier.model_names.items():
                if len(space) == SPACE_BYTES:
                    stored[space] = shown_name(model)
        return stored | self._model_by_space

    def models_called(self, names: Sequence[str]) -> set[str]:
        """These names, and the models that have one of them as an alias."""
        wanted = {shown_name(name) for name in names}
        self._read_stored_aliases()
        aliased = {model for model, aliases in self._aliases_by_model.items() if not wanted.isdisjoint(aliases)}
        return wanted | aliased

    def set_model(
        self, spaces: Sequence[bytes], model: str, aliases: Sequence[str], connected_spaces: Set[bytes]
    ) -> None:
        """Copies of a checkpoint have the same spaces, so a space's former name and its aliases become aliases.

        `connected_spaces` are those of all clients. They may get chunks yet, which a clear must then find.
        """
        model = shown_name(model)
        model_by_space = self.model_by_space
        former_names = dict.fromkeys(model_by_space.get(space, "") for space in spaces)
        model_by_space.update(dict.fromkeys(spaces, model))
        if len(model_by_space) > MAX_MODELS:
            used_spaces = set(spaces) | self._spaces_with_chunks()
            used = [(space, name) for space, name in model_by_space.items() if space in used_spaces]
            empty_spaces = connected_spaces - used_spaces
            used += [(space, name) for space, name in model_by_space.items() if space in empty_spaces]
            model_by_space = dict(used[:MAX_MODELS])
        self._model_by_space = model_by_space

        self._read_stored_aliases()
        new_aliases = []
        for former_name in former_names:
            if former_name and former_name != model:
                new_aliases += self._aliases_by_model.get(former_name, [])
                new_aliases.append(former_name)
        new_aliases += [shown_name(alias) for alias in aliases]
        if new_aliases:
            self._add_aliases(model, new_aliases)
        models = set(model_by_space.values())
        self._aliases_by_model = {name: known for name, known in self._aliases_by_model.items() if name in models}
        self._write_to_tiers()

    def add_to_namespace(
        self, run: str, spaces: Sequence[bytes], fields: namespaces.Fields, replaces_epoch: bool = False
    ) -> None:
        """Add what one of a run's processes knows of its namespace. An epoch changes, so it can be replaced."""
        known = self._namespace_by_run.get(run, RunNamespace([], {}))
        distinct_spaces = list(dict.fromkeys([*known.spaces, *spaces]))
        merged = RunNamespace(distinct_spaces[:MAX_MODELS], dict(known.fields))
        if replaces_epoch:
            merged.fields.pop("epoch", None)
        namespaces.merge(merged.fields, fields)
        if len(msgspec.msgpack.encode(merged)) > MAX_NAMESPACE_BYTES:
            return
        # The run moves to the end, as the latest.
        self._namespace_by_run.pop(run, None)
        self._namespace_by_run[run] = merged
        self._namespace_by_run = self.namespaces()
        self._write_to_tiers()

    def namespaces(self) -> dict[str, RunNamespace]:
        """By run, oldest first: those in use, and the latest run of each other namespace that has chunks."""
        spaces_with_chunks = self._spaces_with_chunks()
        connected = [(run, namespace) for run, namespace in self._namespace_by_run.items() if self.clients_by_run[run]]
        kept = dict(connected[-MAX_NAMESPACES:])
        for run, namespace in reversed(self._namespace_by_run.items()):
            if len(kept) >= MAX_NAMESPACES:
                break
            if run in kept or spaces_with_chunks.isdisjoint(namespace.spaces):
                continue
            if all(namespace.fields != other.fields for other in kept.values()):
                kept[run] = namespace
        return {run: namespace for run, namespace in self._namespace_by_run.items() if run in kept}

    def _add_aliases(self, model: str, new_aliases: list[str]) -> None:
        aliases = self._aliases_by_model.pop(model, []) + new_aliases
        latest_first = list(dict.fromkeys(reversed(aliases)))
        self._aliases_by_model[model] = list(reversed(latest_first[:MAX_ALIASES]))

    def _read_stored_aliases(self) -> None:
        """This is done before each use, since a folder may open long after the store has started."""
        for tier in self._tiers:
            for entry, text in tier.model_names.items():
                if not entry.startswith(_ALIASES_ENTRY):
                    continue
                model = entry.removeprefix(_ALIASES_ENTRY).decode(errors="replace")
                with suppress(msgspec.DecodeError):
                    self._aliases_by_model.setdefault(model, msgspec.json.decode(text, type=list[str]))

    def _write_to_tiers(self) -> None:
        """Hand over all models' names, and as many of the latest aliases and namespaces as fit in `KEPT_BYTES`."""
        if not self._tiers:
            return
        self._read_stored_aliases()
        table = self.model_by_space
        bytes_left = KEPT_BYTES
        for model, aliases in reversed(self._aliases_by_model.items()):
            entry = _ALIASES_ENTRY + model.encode()
            text = msgspec.json.encode(aliases).decode()
            size = len(msgspec.msgpack.encode({entry: text}))
            if size <= bytes_left and model in table.values():
                table[entry] = text
                bytes_left -= size
        latest_first: dict[str, RunNamespace] = {}
        for run, namespace in reversed(self._namespace_by_run.items()):
            size = len(msgspec.json.encode({run: namespace}))
            if size <= bytes_left:
                latest_first[run] = namespace
                bytes_left -= size
        oldest_first = dict(reversed(latest_first.items()))
        table[_NAMESPACES_ENTRY] = msgspec.json.encode(oldest_first).decode()
        for tier in self._tiers:
            tier.set_model_names(table)


def shown_name(model: str) -> str:
    """A model's name as it is shown and kept: cut to length, and without the password or token of a URL."""
    encoded = without_secrets(model).encode(errors="replace")
    return encoded[:MAX_NAME_BYTES].decode(errors="ignore")
