"""The two ways in which hints reach one of vLLM's requests."""

from typing import Any

import msgspec

from kvlift.core.context import RequestContext
from kvlift.core.hints import RequestHints, parse_hints


def hints_of(request: Any, context: RequestContext) -> RequestHints:
    """vLLM's HTTP server has no field for `kv_hints`, so they are also taken from `kv_transfer_params`."""
    params = request.kv_transfer_params
    hints = parse_hints(params.get("kv_hints") if isinstance(params, dict) else None, context)
    envelope = request.kv_hints
    if envelope is not None:
        actions = [msgspec.structs.asdict(action) for action in envelope.actions]
        parse_hints({"protocol_version": envelope.protocol_version, "actions": actions}, context, hints)
    return hints
