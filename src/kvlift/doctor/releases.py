"""The engines that are installed, against those that kvlift supports. None is imported."""

from collections.abc import Callable, Iterator
from importlib import metadata

from kvlift.config import Settings
from kvlift.doctor.finding import Finding
from kvlift.engines.sglang import launch as sglang
from kvlift.engines.vllm import releases as vllm
from kvlift.errors import ConfigError

OLDEST_TRANSFORMERS = "5.17"


def check(settings: Settings) -> Iterator[Finding]:
    findings = []
    if version := vllm.installed():
        findings.append(_judge("vLLM", version, vllm.SUPPORTED, vllm.check_release, tested=not vllm.untested()))
    if version := sglang.installed():
        tested = sglang.release(version) == sglang.release(sglang.TESTED)
        findings.append(_judge("SGLang", version, sglang.TESTED, sglang.check_release, tested))
    for found in [*metadata.distributions(name="transformers")][:1]:
        if sglang.release(found.version) >= sglang.release(OLDEST_TRANSFORMERS):
            findings.append(Finding("ok", f"Transformers {found.version}"))
        else:
            # An engine may pin it, and doesn't need it to be newer.
            fact = f"Transformers {found.version} is too old for PrefixCache and `kvlift demo`"
            findings.append(Finding("note", fact, f"to use those, install {OLDEST_TRANSFORMERS} or later"))
    advice = "to use one, install kvlift into its environment"
    yield from findings or [Finding("note", "no vLLM, SGLang or Transformers in this environment", advice)]


def _judge(engine: str, version: str, supported: str, check_release: Callable[[], None], tested: bool) -> Finding:
    advice = f"install {engine} {supported}"
    try:
        check_release()
    except ConfigError as error:
        return Finding("failure", str(error), advice)
    if tested:
        return Finding("ok", f"{engine} {version}")
    return Finding("warning", f"kvlift was not tested with {engine} {version}", advice)
