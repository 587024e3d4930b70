"""Which releases of each engine kvlift can serve. This reads the packages' metadata, and imports none of them."""

import re
from dataclasses import dataclass
from importlib import metadata

from kvlift.errors import ConfigError


@dataclass
class SupportedReleases:
    """The range of an engine's releases that kvlift was tested with. Only as many parts count as `oldest` has."""

    engine: str
    oldest: str
    newest: str
    untagged: str
    """The version that a build from source has if the repository's tags are missing, whatever its age."""

    @property
    def supported(self) -> str:
        if self.oldest == self.newest:
            return self.oldest
        return f"{self.oldest} to {self.newest}"

    def installed(self) -> str | None:
        try:
            return metadata.version(self.engine.lower())
        except metadata.PackageNotFoundError:
            return None

    def check(self) -> None:
        """Raise `ConfigError` if the installed release is too old."""
        version = self.installed()
        if version and parse_version(self.untagged) < self._series(version) < parse_version(self.oldest):
            raise ConfigError(f"{self.engine} {version} is too old: kvlift supports {self.supported}")

    def untested_warning(self) -> str | None:
        """A warning, if the release is not one that kvlift was tested with."""
        version = self.installed() or "unknown"
        if parse_version(self.oldest) <= self._series(version) <= parse_version(self.newest):
            return None
        return (
            f"kvlift was tested with {self.engine} {self.supported}, and this is {version}. "
            "It goes on if its self-check passes."
        )

    def _series(self, version: str) -> tuple[int, ...]:
        num_parts = len(parse_version(self.oldest))
        return parse_version(version)[:num_parts]


def parse_version(version: str) -> tuple[int, ...]:
    """A version in a form that can be compared: "0.36.1rc2" gives (0, 36, 1, 2)."""
    return tuple(map(int, re.findall(r"\d+", version)))


VLLM = SupportedReleases("vLLM", "0.32", "0.36", untagged="0.1")
SGLANG = SupportedReleases("SGLang", "0.5.23", "1.0.1", untagged="0.0.0")
