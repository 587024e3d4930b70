"""What a namespace is made of, as named fields that an operator may see and compare.

A namespace is all that an engine puts in its keys besides the prompt. Engines share KV only within one.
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

_SECRET_NAME = re.compile(r"secret|passw|salt|credential", re.IGNORECASE)
_SECRET_TEXT_NAME = re.compile(r"token|key|auth|cookie|header", re.IGNORECASE)
"""Text under such a name may be a secret, while a number counts tokens or heads."""
_PLAIN_TEXT = re.compile(r"(?!.*://)[\w .,:+/@#-]*", re.ASCII)
_MAX_MAPPING_ENTRIES = 256
"""A larger mapping is a table, such as a classifier's labels, and becomes one field."""
_MAX_FIELDS_PER_PART = MAX_FIELDS * 3 // 4
"""This keeps a large model config from crowding out the layouts."""


class EngineIdentity(NamedTuple):
    """Who fills a namespace, and all that it puts in its keys besides the layout."""

    engine: str
    run: str
    """The same for all of one engine's processes, and for no other engine. Empty if it has only one."""
    model: Mapping[str, object]
    aliases: Sequence[str] = ()
    """Other names by which `kvlift clear --model` finds the model, such as those that it is served under."""

    def fields(self, layouts: Iterable[Mapping[str, object]] = ()) -> Fields:
        parts = [{"engine": self.engine, **self.model}, *layouts]
        fields: Fields = {}
        for part in parts:
            merge(fields, _fields_of(part))
        return fields


def real_paths(name: str) -> list[str]:
    """If a model's name is a path on this host: that path, absolute and without links. Otherwise an empty list."""
    if not os.path.exists(name):
        return []
    return [_valid_utf8(os.path.realpath(name))]


def merge(into: Fields, more: Mapping[str, list[str]]) -> None:
    """Add the values in `more` to those that each field has, within the limits."""
    for name, values in more.items():
        if name in into or len(into) < MAX_FIELDS:
            all_values = {*into.get(name, ()), *values}
            into[name] = sorted(all_values)[:MAX_VALUES]


def differing_fields(ours: Fields, theirs: Fields) -> list[str]:
    """The names of the fields in which two namespaces differ."""
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def digest(value: object) -> str:
    """A short hash to show in place of a value."""
    return sha256(ascii(value).encode()).hexdigest()[:12]


def private_epoch(run: str) -> str:
    """The value of a field that only this run of an engine has."""
    return f"private to one run #{digest(run)}"


def _fields_of(part: Mapping[str, object]) -> Fields:
    pairs = list(_flatten("", part))
    surplus = pairs[_MAX_FIELDS_PER_PART:]
    if surplus:
        # What can't be listed still counts, as one field.
        pairs = pairs[:_MAX_FIELDS_PER_PART]
        pairs.append(("others", f"#{digest(surplus)}"))
    return {name: [text] for name, text in pairs}


def _flatten(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """The dotted name and the text to show of each value that is nested in `value`. The top level's `name` is empty."""
    attributes = _attributes_of(value)
    if attributes:
        value = attributes
    if isinstance(value, Mapping) and value and (len(value) <= _MAX_MAPPING_ENTRIES or not name):
        for key, item in value.items():
            item_name = f"{name}.{key}" if name else str(key)
            yield from _flatten(item_name, item)
        return
    if isinstance(value, list) and value:
        records = [_attributes_of(item) for item in value]
        if all(records):
            yield from _flatten_records(name, records)
            return
    yield _valid_utf8(name)[-MAX_TEXT:], _shown_text(name, value)


def _flatten_records(name: str, records: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    """Such a list has a record for each layer, and they are mostly alike. So each attribute becomes one field."""
    yield f"{name}.count", str(len(records))
    for key in records[0]:
        column = [record[key] for record in records]
        if column.count(column[0]) == len(column):
            yield from _flatten(f"{name}.{key}", column[0])
        else:
            yield from _flatten(f"{name}.{key}", column)


def _attributes_of(value: Any) -> dict[str, Any]:
    """The attributes of a dataclass or a named tuple. Empty for any other value."""
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if hasattr(value, "_asdict"):
        return dict(value._asdict())
    return {}


def _shown_text(name: str, value: object) -> str:
    """The value as text, or a digest of that text if it is long or may be a secret."""
    text = value if isinstance(value, str) and value else json.dumps(value, default=str)
    if len(text) <= MAX_TEXT and not _SECRET_NAME.search(name):
        text_is_secret = bool(_SECRET_TEXT_NAME.search(name))
        if _is_safe_to_show(value, text_is_secret):
            return text
    return f"#{digest(text)}"


def _is_safe_to_show(value: object, text_is_secret: bool) -> bool:
    if isinstance(value, list | tuple):
        return all(_is_safe_to_show(item, text_is_secret) for item in value)
    if isinstance(value, str):
        if not value:
            return True
        return not text_is_secret and bool(_PLAIN_TEXT.fullmatch(value))
    return isinstance(value, int | float | None) or value == {}


def _valid_utf8(text: str) -> str:
    return text.encode(errors="replace").decode()
