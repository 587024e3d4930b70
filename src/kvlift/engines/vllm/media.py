"""Keeping KV private to one run of an engine where a client, and not the content, has named an image.

A client's uuid may stand for another image in another engine.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

# An adapter's hash comes first if LoRA applies to the encoder. From 0.35 a client's uuid starts with "uuid:".
_CONTENT_HASH = re.compile(r"([0-9a-f]+:)?(content:)?[0-9a-f]{64}")


def uuids_with_run(uuids: Mapping[str, Sequence[str | None] | None], run: str) -> dict[str, list[str | None]]:
    """Add the run's name to each of a client's uuids, which are given by modality.

    The front end must do this, because vLLM may go on to hash a uuid, after which it looks like a content hash.
    """
    private_uuids = {}
    for modality, item_uuids in uuids.items():
        if item_uuids is not None:
            private_uuids[modality] = [None if uuid is None else f"{uuid} {run}" for uuid in item_uuids]
    return private_uuids


def first_uuid_offset(request: Any) -> int | None:
    """The position, in tokens, of the first item that has no content hash. Its uuid may have bypassed the front end."""
    features = request.mm_features or ()
    offsets = [feature.mm_position.offset for feature in features if not _CONTENT_HASH.match(feature.identifier)]
    return min(offsets, default=None)
