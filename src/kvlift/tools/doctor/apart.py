"""Running a check in a child, since a dead mount, a wedged driver or Mooncake can hang or crash whoever touches it."""

import os
import signal
import socket
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import msgspec

from kvlift.config.variables import MOONCAKE_FILE
from kvlift.errors import ConfigError
from kvlift.tools.doctor.finding import Finding
from kvlift.urls import without_secrets

TIDY_SECONDS, EXIT_SECONDS = 5.0, 1.0
LAST_WORDS_CHARS = 300

Check = Callable[[], Iterable[Finding]]


def run_apart(check: Check, seconds: float) -> Iterator[Finding]:
    """Its findings as they come, and a failure if it doesn't end well and in time. It forks, so start no thread."""
    ours, theirs = socket.socketpair()
    with ours, ours.makefile("rb") as lines, open(os.memfd_create("kvlift-doctor"), "rb") as output:
        with theirs:
            if not (pid := os.fork()):
                try:
                    _as_child(check, theirs, output.fileno())
                finally:
                    os._exit(0)
        deadline = time.monotonic() + seconds
        try:
            while True:
                ours.settimeout(max(deadline - time.monotonic(), 0.001))
                if (line := lines.readline()) == b"\n":
                    return
                if not line:
                    break
                yield msgspec.json.decode(line, type=Finding)
        except TimeoutError:
            advice = "look in `dmesg` for a hung drive, mount or GPU, and in `top` for a host that is overloaded"
            yield Finding("failure", f"the check didn't end within {seconds:.0f} seconds", advice)
            return
        except KeyboardInterrupt:
            _interrupt(pid, ours)
            raise
        finally:
            code = _end(pid)
        output.seek(0)
        said = without_secrets(output.read().decode(errors="replace"))[-LAST_WORDS_CHARS:].strip().rpartition("\n")[2]
        fact = f"the check crashed: {said or signal.strsignal(-code) if code < 0 else said}"
        yield Finding("failure", fact, "repair or reinstall what this check is about")


def _as_child(check: Check, parent: socket.socket, output: int) -> None:
    try:
        os.setpgid(0, 0)
        # One that can't be killed must not keep open the pipe that our reader waits on.
        for descriptor in (1, 2):
            os.dup2(output, descriptor)
        # The check has the settings. The caches that it makes must use only those that it gives them.
        for name in [name for name in os.environ if name.upper().startswith(("KVLIFT_", MOONCAKE_FILE))]:
            del os.environ[name]
        for finding in _with_refusals(check):
            parent.sendall(msgspec.json.encode(_printable(finding)) + b"\n")
        parent.sendall(b"\n")
    except BaseException as error:  # noqa: BLE001 - the parent reports it
        os.write(output, " ".join(traceback.format_exception_only(error)[0].split()).encode(errors="replace"))


def _with_refusals(check: Check) -> Iterator[Finding]:
    try:
        yield from check()
    except ConfigError as error:
        yield Finding.of("failure", error)


def _printable(finding: Finding) -> Finding:
    """A path need not be UTF-8, and a URL may hold a password."""

    def shown(text: str) -> str:
        return without_secrets(text).encode(errors="backslashreplace").decode()

    return Finding(finding.status, shown(finding.fact), finding.advice and shown(finding.advice))


def _interrupt(pid: int, child: socket.socket) -> None:
    """Give it a moment to remove its scratch files."""
    os.kill(pid, signal.SIGINT)
    child.settimeout(TIDY_SECONDS)
    with suppress(OSError):
        while child.recv(1 << 16):
            pass


def _end(pid: int) -> int:
    """Kill the child and all that it started. One that is stuck in the kernel is left behind."""
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
    deadline = time.monotonic() + EXIT_SECONDS
    while not (ended := os.waitpid(pid, os.WNOHANG))[0] and time.monotonic() < deadline:
        time.sleep(0.002)
    return os.waitstatus_to_exitcode(ended[1])
