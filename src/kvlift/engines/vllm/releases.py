"""Which releases of vLLM kvlift can serve. This reads the package's metadata, and doesn't import it."""

import re
from importlib import metadata

from kvlift.errors import ConfigError

OLDEST, NEWEST = (0, 32), (0, 35)
SUPPORTED = f"{OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}"


def installed() -> str | None:
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return None


def check_release() -> None:
    # A build from source without its tags calls itself 0.1.dev, whatever its age.
    if (version := installed()) and (0, 1) < _series(version) < OLDEST:
        raise ConfigError(f"vLLM {version} is too old: kvlift supports {SUPPORTED}")


def untested() -> str | None:
    """A warning, if the release is not one that kvlift was tested with."""
    if OLDEST <= _series(version := installed() or "unknown") <= NEWEST:
        return None
    return f"kvlift was tested with vLLM {SUPPORTED}, and this is {version}. It goes on if its self-check passes."


def _series(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
