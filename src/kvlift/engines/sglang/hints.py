"""Finding the hints in one of SGLang's requests. This imports no SGLang."""

import json
from typing import Any

from msgspec.structs import asdict

MAX_TEXT_CHARACTERS = 16384
"""Of an envelope that comes as JSON text. A longer one is ignored."""


def hints_envelope_of(req: Any) -> object:
    """The request's `kv_hints` for `parse_hints`, or None.

    SGLang's OpenAI API has no such field, and its `custom_params` take no nested values. So there they are JSON text.
    """
    if req.kv_hints is not None:
        actions = [asdict(action) for action in req.kv_hints.actions]
        return asdict(req.kv_hints) | {"actions": actions}
    custom_params = req.sampling_params.custom_params
    if not isinstance(custom_params, dict):
        return None
    text = custom_params.get("kv_hints")
    if not isinstance(text, str) or len(text) > MAX_TEXT_CHARACTERS:
        return text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        # Text is no envelope, so the parser counts it as ignored.
        return text
