"""Checks the engines that are installed against the releases that kvlift supports. None is imported."""

from collections.abc import Iterator
from importlib import metadata

from kvlift.config import Settings
from kvlift.engines.releases import SGLANG, VLLM, SupportedReleases, parse_version
from kvlift.errors import ConfigError
from kvlift.tools.doctor.finding import Finding

OLDEST_TRANSFORMERS = "5.17"


def check(settings: Settings) -> Iterator[Finding]:
    findings = []
    for releases in (VLLM, SGLANG):
        version = releases.installed()
        if version:
            findings.append(_check_engine(releases, version))
    transformers = list(metadata.distributions(name="transformers"))
    if transformers:
        findings.append(_check_transformers(transformers[0].version))
    if not findings:
        advice = "to use one, install kvlift into its environment"
        findings.append(Finding("note", "no vLLM, SGLang or Transformers in this environment", advice))
    yield from findings


def _check_engine(releases: SupportedReleases, version: str) -> Finding:
    advice = f"install {releases.engine} {releases.supported}"
    try:
        releases.check()
    except ConfigError as error:
        return Finding("failure", str(error), advice)
    if releases.untested_warning():
        return Finding("warning", f"kvlift was not tested with {releases.engine} {version}", advice)
    return Finding("ok", f"{releases.engine} {version}")


def _check_transformers(version: str) -> Finding:
    if parse_version(version) >= parse_version(OLDEST_TRANSFORMERS):
        return Finding("ok", f"Transformers {version}")
    # This is only a note, since an engine may pin an old release and doesn't need a newer one.
    fact = f"Transformers {version} is too old for PrefixCache and `kvlift demo`"
    return Finding("note", fact, f"to use those, install {OLDEST_TRANSFORMERS} or later")
