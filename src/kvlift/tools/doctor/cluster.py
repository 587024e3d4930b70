"""Checks Mooncake's libraries and, if the settings name one, its pool. Nothing here gives the pool memory."""

import os
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec

from kvlift.client.launch import arena_size, held_by_stores
from kvlift.config import Settings
from kvlift.errors import ConfigError
from kvlift.tiers.cluster.membership import PoolMembership
from kvlift.tiers.cluster.options import ClusterOptions
from kvlift.tools.doctor import round_trip
from kvlift.tools.doctor.finding import TIER_OF_SHARED_STORE, Finding, Status
from kvlift.units import MIB


def check(settings: Settings) -> Iterator[Finding]:
    if settings.store:
        yield TIER_OF_SHARED_STORE
        return
    options = ClusterOptions.of(settings)
    if options:
        yield from _check_pool(settings, options)
    else:
        yield _check_libraries()


def _check_libraries() -> Finding:
    """Say whether the cluster tier, which is off, could be turned on."""
    if not find_spec("mooncake"):
        return Finding("note", "off", "to share KV among hosts, install the extra [mooncake] and set cluster_master")
    try:
        import_module("mooncake.store")
    except ImportError as error:
        advice = "before setting cluster_master, install the system's libibverbs, libnuma and libcurl"
        return Finding("note", f"off, and Mooncake's client can't be imported: {error}", advice)
    return Finding("note", "off, and Mooncake's client can be imported", "set cluster_master to share KV among hosts")


def _check_pool(settings: Settings, options: ClusterOptions) -> Iterator[Finding]:
    for doubt in options.warnings:
        yield Finding("note", doubt)
    try:
        host_size = settings.host_size or arena_size(None)
        # Whether it also fits beside running stores is for the check of memory to say.
        options.check_host(host_size - held_by_stores())
        problem = _ask_master(options.as_guest)
    except ConfigError as error:
        yield Finding.from_error("failure", error)
        return
    if problem:
        advice = "start mooncake_master there, or correct cluster_master"
        yield Finding("failure", f"can't use Mooncake at {options.shown_master!r}: {problem}", advice)
        return
    yield Finding("ok", options.topology)
    if options.writes:
        yield from _check_round_trip(settings, options)


def _ask_master(options: ClusterOptions) -> str | None:
    """Join the pool for a moment, and return what went wrong, if anything."""
    with open(os.memfd_create("kvlift-doctor"), "wb") as arena:
        arena.truncate(MIB)
        membership = PoolMembership(options, arena.fileno())
        try:
            return membership.check("kvlift/doctor")
        finally:
            membership.client.kill()


def _check_round_trip(settings: Settings, options: ClusterOptions) -> Iterator[Finding]:
    """Use the user's cluster settings, but as a guest, which gives the pool no memory."""
    guest_settings = {name: getattr(settings, name) for name in settings.sources if name.startswith("cluster_")}
    guest_settings["cluster_mode"] = None
    guest_settings["cluster_segment_size"] = 0
    guest_settings["cluster_hostname"] = options.as_guest.hostname
    guest_settings["encryption_key_file"] = settings.encryption_key_file
    advice = "check that an owner or an embedded store runs, and that this host reaches its ports"
    # The first embedded host finds a pool without memory, which is no failure.
    status_if_failed: Status = "warning" if options.segment_size else "failure"
    yield from round_trip.check_tier("cluster", advice, status_if_failed, **guest_settings)
