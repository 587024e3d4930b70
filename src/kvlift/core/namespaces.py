"""What a namespace is made of, as named fields that an operator may see and compare.

A field shows its value only if that is short and can't be a secret. Otherwise it shows a digest, which still tells
whether two engines agree. Salts are no part of a namespace, and never come here.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, is_dataclass
from hashlib import sha256
from typing import Any, NamedTuple

MAX_FIELDS = 512
MAX_VALUES = 256
MAX_TEXT = 100
MAX_ALIASES = 32

Fields = dict[str, list[str]]
"""A field has several values where an engine's groups or ranks differ in it."""

_SECRET = re.compile(r"secret|passw|salt|credential", re.IGNORECASE)
# A number under such a name counts tokens or heads.
_SECRET_TEXT = re.compile(r"token|key|auth|cookie|header", re.IGNORECASE)
_PLAIN = re.compile(r"(?!.*://)[\w .,:+/@#-]*", re.ASCII)
# Larger ones are tables, such as a classifier's labels.
_MAX_ENTRIES = 256


class EngineIdentity(NamedTuple):
    """Who fills a namespace, and all that it puts in its keys besides the layout."""

    engine: str
    run: str
    """The same for all of one engine's processes, and for no other engine. Empty if it has only one."""
    model: Mapping[str, object]
    aliases: Sequence[str] = ()
    """Other names by which `kvlift clear --model` finds the model, such as those that it is served under."""

    def fields(self, layouts: Iterable[Mapping[str, object]] = ()) -> Fields:
        fields: Fields = {}
        for part in ({"engine": self.engine, **self.model}, *layouts):
            merge(fields, {name: [value] for name, value in _limited([*_flatten("", part)])})
        return fields


def real_paths(name: str) -> list[str]:
    """If a model's name is a path here: that path, absolute and without links. Otherwise nothing."""
    return [os.path.realpath(name).encode(errors="replace").decode()] if os.path.exists(name) else []


def merge(into: Fields, more: Mapping[str, list[str]]) -> None:
    for name, values in more.items():
        if name in into or len(into) < MAX_FIELDS:
            into[name] = sorted({*into.get(name, ()), *values})[:MAX_VALUES]


def differing(ours: Fields, theirs: Fields) -> list[str]:
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def digest(value: object) -> str:
    return sha256(ascii(value).encode()).hexdigest()[:12]


def private(run: str) -> str:
    """The value of a field that only this run of an engine has."""
    return f"private to one run #{digest(run)}"


def _limited(fields: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Leaves room for the other parts. What a large config has beyond that still counts, as one field."""
    most = MAX_FIELDS * 3 // 4
    return fields if len(fields) <= most else [*fields[:most], ("others", f"#{digest(fields[most:])}")]


def _flatten(name: str, value: Any) -> Iterator[tuple[str, str]]:
    value = _record(value) or value
    if isinstance(value, Mapping) and value and (len(value) <= _MAX_ENTRIES or not name):
        for key, own in value.items():
            yield from _flatten(f"{name}.{key}" if name else str(key), own)
    elif isinstance(value, list) and value and all(rows := [*map(_record, value)]):
        # One for each layer, and mostly alike.
        yield f"{name}.count", str(len(rows))
        for key in rows[0]:
            column = [row[key] for row in rows]
            yield from _flatten(f"{name}.{key}", column[0] if column.count(column[0]) == len(column) else column)
    else:
        text = value if isinstance(value, str) and value else json.dumps(value, default=str)
        shown = len(text) <= MAX_TEXT and not _SECRET.search(name) and _is_plain(value, bool(_SECRET_TEXT.search(name)))
        yield name.encode(errors="replace").decode()[-MAX_TEXT:], text if shown else f"#{digest(text)}"


def _record(value: Any) -> dict[str, Any]:
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else getattr(value, "_asdict", dict)()


def _is_plain(value: object, secret: bool) -> bool:
    if isinstance(value, list | tuple):
        return all(_is_plain(own, secret) for own in value)
    if isinstance(value, str):
        return not value or (not secret and bool(_PLAIN.fullmatch(value)))
    return isinstance(value, int | float | None) or value == {}
