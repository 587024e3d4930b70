"""Hints that come with an engine's request, in vLLM's `kv_hints` envelope. Any client may have written them.

    {"protocol_version": "0.1", "message_id": "m1", "actions": [
        {"action_id": "a1", "action_type": "cpu.retain", "action_version": "1", "payload": {"ttl_s": 600}}]}

What vLLM calls a lease is a *retention* here, since a lease is a copy's hold on its chunks.
"""

from collections import Counter
from dataclasses import dataclass, field
from hashlib import sha256
from math import inf
from typing import Any, Literal, get_args

from kvlift.core.context import RequestContext
from kvlift.core.tenants import SESSION_BYTES, session_of

HintAction = Literal["retain", "release", "invalidate", "prefetch"]

PROTOCOL_VERSION = "0.1"
DEFAULT_RETAIN_SECONDS = 300.0
MAX_RETAIN_SECONDS = 3600.0
MAX_LEASE_ID = 256
"""In characters."""
MAX_ACTIONS = 16
"""An envelope with more is ignored."""

_ACTION_BY_TYPE: dict[str, HintAction] = {f"cpu.{action}": action for action in get_args(HintAction)}


@dataclass
class RequestHints:
    """What one request asks for. Retentions go by their `retention_name`."""

    on_arrival: list[tuple[HintAction, bytes]] = field(default_factory=list)
    """The releases, invalidations and prefetches, each with the name that it is for."""
    retain_seconds: dict[bytes, float] = field(default_factory=dict)
    """By name. They begin when the request ends."""
    forbids_saves: bool = False
    """It invalidates whatever it would save, so the engine's adapter must save nothing of it."""
    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By the labels of the metric `hints`."""

    @property
    def final_releases(self) -> list[bytes]:
        """The names to release again when the request ends, since it has used their chunks meanwhile."""
        return [name for action, name in self.on_arrival if action == "release" and name not in self.retain_seconds]


def parse_hints(envelope: object, context: RequestContext, hints: RequestHints | None = None) -> RequestHints:
    """Read an envelope, which may be any JSON value. Whatever is wrong with it is counted, and never raises.

    Given the `hints` of the request's other envelope, it adds to those.
    """
    hints = hints or RequestHints()
    if envelope is None:
        return hints
    actions = _actions_in(envelope)
    if actions is None:
        hints.outcomes["unknown", "ignored"] += 1
        return hints
    seen_ids: set[str] = set()
    for entry in actions:
        action_type = entry.get("action_type") if isinstance(entry, dict) else None
        if isinstance(action_type, str) and not action_type.startswith("cpu."):
            # It is for another connector, or for a router.
            continue
        action = _ACTION_BY_TYPE.get(action_type) if isinstance(action_type, str) else None
        is_accepted = False
        if action and _is_well_formed(entry) and entry["action_id"] not in seen_ids:
            seen_ids.add(entry["action_id"])
            is_accepted = _add_action(hints, action, entry["payload"], context)
        hints.outcomes[action or "unknown", "accepted" if is_accepted else "ignored"] += 1
    return hints


def retention_name(context: RequestContext, lease_id: str) -> bytes:
    """Each session has its own lease ids. The one that equals its `session_id` is named as the session is."""
    if session_of(context.tenant, lease_id) == context.session:
        return context.session
    owner = context.tenant + context.session.ljust(SESSION_BYTES, b"\0")
    return sha256(b"lease" + owner + lease_id.encode(errors="surrogatepass")).digest()[:SESSION_BYTES]


def _actions_in(envelope: object) -> list[Any] | None:
    if not isinstance(envelope, dict) or envelope.get("protocol_version") != PROTOCOL_VERSION:
        return None
    actions = envelope.get("actions")
    if not isinstance(actions, list) or len(actions) > MAX_ACTIONS:
        return None
    return actions


def _is_well_formed(entry: dict[str, Any]) -> bool:
    version = entry.get("action_version")
    is_supported = isinstance(version, str) and version.partition(".")[0] == "1"
    return is_supported and isinstance(entry.get("action_id"), str) and isinstance(entry.get("payload"), dict)


def _add_action(hints: RequestHints, action: HintAction, payload: dict[str, Any], context: RequestContext) -> bool:
    """Return whether the payload is valid."""
    if action == "invalidate" and "scope" in payload:
        is_valid = payload["scope"] == "request" and "lease_id" not in payload
        hints.forbids_saves |= is_valid
        return bool(is_valid)
    name = _name_in(payload, action, context)
    if not name:
        return False
    if action == "retain":
        seconds = _seconds_in(payload)
        if seconds:
            hints.retain_seconds[name] = max(seconds, hints.retain_seconds.get(name, 0))
        return bool(seconds)
    if action != "prefetch":
        hints.retain_seconds.pop(name, None)
    # Each costs the store a pass over the session's chunks.
    if (action, name) not in hints.on_arrival:
        hints.on_arrival.append((action, name))
    return True


def _name_in(payload: dict[str, Any], action: HintAction, context: RequestContext) -> bytes | None:
    lease_id = payload.get("lease_id")
    if lease_id is None and action != "invalidate":
        return context.session
    if isinstance(lease_id, str) and 0 < len(lease_id) <= MAX_LEASE_ID:
        return retention_name(context, lease_id)
    return None


def _seconds_in(payload: dict[str, Any]) -> float | None:
    seconds = payload.get("ttl_s")
    if seconds is None:
        return DEFAULT_RETAIN_SECONDS
    if type(seconds) in (int, float) and 0 < seconds < inf:
        return float(min(seconds, MAX_RETAIN_SECONDS))
    return None
