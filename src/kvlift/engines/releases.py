"""Which releases of each engine kvlift can serve. This reads the packages' metadata, and imports none of them."""

import re
from dataclasses import dataclass
from importlib import metadata

from kvlift.errors import ConfigError


@dataclass
class Releases:
    """Versions are compared in as many parts as `oldest` has."""

    engine: str
    oldest: str
    newest: str
    untagged: str
    """What a build from source calls itself without its tags, whatever its age."""

    @property
    def supported(self) -> str:
        return self.oldest if self.oldest == self.newest else f"{self.oldest} to {self.newest}"

    def installed(self) -> str | None:
        try:
            return metadata.version(self.engine.lower())
        except metadata.PackageNotFoundError:
            return None

    def check(self) -> None:
        if (version := self.installed()) and numbers(self.untagged) < self._series(version) < numbers(self.oldest):
            raise ConfigError(f"{self.engine} {version} is too old: kvlift supports {self.supported}")

    def untested(self) -> str | None:
        """A warning, if the release is not one that kvlift was tested with."""
        if numbers(self.oldest) <= self._series(version := self.installed() or "unknown") <= numbers(self.newest):
            return None
        return (
            f"kvlift was tested with {self.engine} {self.supported}, and this is {version}. "
            "It goes on if its self-check passes."
        )

    def _series(self, version: str) -> tuple[int, ...]:
        return numbers(version)[: len(numbers(self.oldest))]


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


VLLM = Releases("vLLM", "0.32", "0.36", untagged="0.1")
SGLANG = Releases("SGLang", "0.5.23", "1.0.1", untagged="0.0.0")
