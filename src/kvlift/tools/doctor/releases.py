"""The engines that are installed, against those that kvlift supports. None is imported."""

from collections.abc import Iterator
from importlib import metadata

from kvlift.config import Settings
from kvlift.engines.releases import SGLANG, VLLM, Releases, numbers
from kvlift.errors import ConfigError
from kvlift.tools.doctor.finding import Finding

OLDEST_TRANSFORMERS = "5.17"


def check(settings: Settings) -> Iterator[Finding]:
    findings = [_judge(releases, version) for releases in (VLLM, SGLANG) if (version := releases.installed())]
    for found in [*metadata.distributions(name="transformers")][:1]:
        if numbers(found.version) >= numbers(OLDEST_TRANSFORMERS):
            findings.append(Finding("ok", f"Transformers {found.version}"))
        else:
            # An engine may pin it, and doesn't need it to be newer.
            fact = f"Transformers {found.version} is too old for PrefixCache and `kvlift demo`"
            findings.append(Finding("note", fact, f"to use those, install {OLDEST_TRANSFORMERS} or later"))
    advice = "to use one, install kvlift into its environment"
    yield from findings or [Finding("note", "no vLLM, SGLang or Transformers in this environment", advice)]


def _judge(releases: Releases, version: str) -> Finding:
    advice = f"install {releases.engine} {releases.supported}"
    try:
        releases.check()
    except ConfigError as error:
        return Finding("failure", str(error), advice)
    if releases.untested():
        return Finding("warning", f"kvlift was not tested with {releases.engine} {version}", advice)
    return Finding("ok", f"{releases.engine} {version}")
