"""`kvlift doctor`: check this machine, and say what to change."""

import json
import logging

import msgspec
from rich.console import Console
from rich.text import Text

from kvlift.cli.flags import AsJson, takes_settings
from kvlift.cli.terminal import one_line
from kvlift.config import SETTINGS, load_settings
from kvlift.errors import KVLiftError
from kvlift.tools.doctor import CHECKS, examine
from kvlift.tools.doctor.finding import Finding

STYLES = {"ok": "green", "note": "cyan", "warning": "yellow", "failure": "bold red"}


@takes_settings(*SETTINGS)
def doctor(as_json: AsJson = False, **settings: object) -> None:
    """Check this machine against the settings, and say what to change."""
    # What it would log becomes findings.
    logging.getLogger("kvlift").addHandler(logging.NullHandler())
    findings = []
    for check, finding in examine(load_settings(settings, source="a flag")):
        findings.append({"check": check, **msgspec.structs.asdict(finding)})
        if not as_json:
            _show(check, finding)
    failed = dict.fromkeys(found["check"] for found in findings if found["status"] == "failure")
    if as_json:
        print(json.dumps({"ok": not failed, "findings": findings}))
    if failed:
        raise KVLiftError(f"these checks failed: {', '.join(failed)}")


def _show(check: str, finding: Finding) -> None:
    """Unwrapped, so that a path or a command can be copied."""
    lead = Text.assemble((f"{finding.status:9}", STYLES[finding.status]), check.ljust(max(map(len, CHECKS)) + 2))
    console = Console(soft_wrap=True)
    console.print(lead + one_line(finding.fact))
    if finding.advice:
        console.print(Text(f"{'':{len(lead)}}-> {one_line(finding.advice)}"))
