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
from kvlift.tools.doctor import CHECKS, run_checks
from kvlift.tools.doctor.finding import Finding

_STATUS_WIDTH = 9
_STYLE_BY_STATUS = {"ok": "green", "note": "cyan", "warning": "yellow", "failure": "bold red"}


@takes_settings(*SETTINGS)
def doctor(as_json: AsJson = False, **settings: object) -> None:
    """Check this machine against the settings, and say what to change."""
    # What the checks would log becomes findings.
    logging.getLogger("kvlift").addHandler(logging.NullHandler())
    findings = []
    failed_checks = []
    for check, finding in run_checks(load_settings(settings, source="a flag")):
        findings.append({"check": check, **msgspec.structs.asdict(finding)})
        if finding.status == "failure" and check not in failed_checks:
            failed_checks.append(check)
        if not as_json:
            _print_finding(check, finding)
    if as_json:
        print(json.dumps({"ok": not failed_checks, "findings": findings}))
    if failed_checks:
        raise KVLiftError(f"these checks failed: {', '.join(failed_checks)}")


def _print_finding(check: str, finding: Finding) -> None:
    """Print without wrapping, so that a path or a command can be copied."""
    status = Text.assemble((finding.status.ljust(_STATUS_WIDTH), _STYLE_BY_STATUS[finding.status]))
    check_width = max(len(name) for name in CHECKS) + 2
    heading = status + check.ljust(check_width)
    console = Console(soft_wrap=True)
    console.print(heading + one_line(finding.fact))
    if finding.advice:
        indent = " " * len(heading)
        console.print(Text(f"{indent}-> {one_line(finding.advice)}"))
