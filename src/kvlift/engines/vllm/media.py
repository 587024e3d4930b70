"""Keeping KV private to one run of an engine where a client, and not the content, has named an image.

A client's uuid may stand for another image in another engine.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

# An adapter's hash comes first if LoRA applies to the encoder. From 0.35 a client's uuid starts with "uuid:".
_CONTENT_HASH = re.compile(r"([0-9a-f]+:)?(content:)?[0-9a-f]{64}")


def with_run(uuids: Mapping[str, Sequence[str | None] | None], run: str) -> dict[str, list[str | None]]:
    """For the front end. vLLM may hash a uuid, after which it looks like a content hash, so the run goes in first."""
    return {
        modality: [None if uuid is None else f"{uuid} {run}" for uuid in own]
        for modality, own in uuids.items()
        if own is not None
    }


def first_uuid_offset(request: Any) -> int | None:
    """For uuids that came another way: the position, in tokens, of the first item that has no content hash."""
    unnamed = (own for own in request.mm_features or () if not _CONTENT_HASH.match(own.identifier))
    return min((own.mm_position.offset for own in unnamed), default=None)
