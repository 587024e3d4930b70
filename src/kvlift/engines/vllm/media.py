"""Telling the media identifiers that vLLM made from the content from those that a client chose.

A client's uuid may stand for another image in another engine, so KV that depends on one is private to this run.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

# An adapter's hash comes first if LoRA applies to the encoder. From 0.35 a client's uuid starts with "uuid:".
_CONTENT_HASH = re.compile(r"([0-9a-f]+:)?(content:)?[0-9a-f]{64,}")


class _ClientUUID(str):
    """Only kvlift's front end makes these, so that other engines' identifiers stay as they are."""


def with_client_uuids_marked(uuids: Mapping[str, Sequence[str | None]]) -> dict[str, list[str | None]]:
    return {
        modality: [None if uuid is None else _ClientUUID(uuid) for uuid in own]
        for modality, own in uuids.items()
        if own is not None
    }


def unlike_content_hashes(hashes: dict[str, list[str]], uuids: Mapping[str, Sequence[str | None]]) -> Any:
    """Add a suffix where a client's uuid would pass for a content hash, as when vLLM hashes it with options."""
    for modality, identifiers in hashes.items():
        for index, uuid in enumerate(uuids.get(modality) or ()):
            if isinstance(uuid, _ClientUUID):
                suffix = "-uuid" if _CONTENT_HASH.fullmatch(identifiers[index]) else ""
                # Even an empty suffix makes it a plain string, which vLLM can serialise.
                identifiers[index] += suffix
    return hashes


def first_uuid_offset(request: Any) -> int | None:
    """The position of the first item that is not named by its content, in tokens."""
    unnamed = (own for own in request.mm_features or () if not _CONTENT_HASH.fullmatch(own.identifier))
    return min((own.mm_position.offset for own in unnamed), default=None)
