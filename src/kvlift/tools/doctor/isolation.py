"""Runs a check in a child, since a dead mount, a wedged driver or Mooncake can hang or crash whoever touches it.

The child sends each finding as a line of JSON, and an empty line when the check has ended.
"""

import os
import signal
import socket
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import msgspec

from kvlift.config.variables import MOONCAKE_FILE_VARIABLE
from kvlift.errors import ConfigError
from kvlift.tools.doctor.finding import Finding
from kvlift.urls import without_secrets

CLEAN_UP_SECONDS = 5.0
EXIT_SECONDS = 1.0
MAX_CRASH_MESSAGE_CHARS = 300

Check = Callable[[], Iterable[Finding]]


def run_in_child(check: Check, timeout_seconds: float) -> Iterator[Finding]:
    """Yield the check's findings as they come, and a failure if it crashes or hangs.

    This forks, so the caller must not have started a thread.
    """
    parent_socket, child_socket = socket.socketpair()
    with (
        parent_socket,
        parent_socket.makefile("rb") as lines,
        open(os.memfd_create("kvlift-doctor"), "rb") as child_output,
    ):
        with child_socket:
            pid = _fork(check, child_socket, child_output.fileno())
        deadline = time.monotonic() + timeout_seconds
        try:
            while True:
                parent_socket.settimeout(max(deadline - time.monotonic(), 0.001))
                line = lines.readline()
                if line == b"\n":
                    return
                if not line:
                    break  # The child has died.
                yield msgspec.json.decode(line, type=Finding)
        except TimeoutError:
            advice = "look in `dmesg` for a hung drive, mount or GPU, and in `top` for a host that is overloaded"
            yield Finding("failure", f"the check didn't end within {timeout_seconds:.0f} seconds", advice)
            return
        except KeyboardInterrupt:
            _interrupt(pid, parent_socket)
            raise
        finally:
            exit_code = _kill(pid)
        child_output.seek(0)
        yield _crash_finding(child_output.read(), exit_code)


def _fork(check: Check, child_socket: socket.socket, output_descriptor: int) -> int:
    """Start the child, and return its pid."""
    pid = os.fork()
    if pid == 0:
        try:
            _child_main(check, child_socket, output_descriptor)
        finally:
            os._exit(0)
    return pid


def _child_main(check: Check, child_socket: socket.socket, output_descriptor: int) -> None:
    try:
        os.setpgid(0, 0)
        # A child that can't be killed must not keep open the pipe on which the command's reader waits.
        os.dup2(output_descriptor, 1)
        os.dup2(output_descriptor, 2)
        # The check has the settings. The caches that it makes must use only those that it gives them.
        for name in list(os.environ):
            if name.upper().startswith(("KVLIFT_", MOONCAKE_FILE_VARIABLE)):
                del os.environ[name]
        for finding in _with_config_errors(check):
            child_socket.sendall(msgspec.json.encode(_printable(finding)) + b"\n")
        child_socket.sendall(b"\n")
    except BaseException as error:  # noqa: BLE001 - the parent reports it
        message = traceback.format_exception_only(error)[0]
        one_line = " ".join(message.split())
        os.write(output_descriptor, one_line.encode(errors="replace"))


def _with_config_errors(check: Check) -> Iterator[Finding]:
    """Run a check. A ConfigError is no crash, but its last finding."""
    try:
        yield from check()
    except ConfigError as error:
        yield Finding.from_error("failure", error)


def _printable(finding: Finding) -> Finding:
    """A path need not be UTF-8, and a URL may hold a password."""

    def clean(text: str) -> str:
        return without_secrets(text).encode(errors="backslashreplace").decode()

    advice = clean(finding.advice) if finding.advice else finding.advice
    return Finding(finding.status, clean(finding.fact), advice)


def _crash_finding(child_output: bytes, exit_code: int) -> Finding:
    """Give the last line that the child printed, or else the signal that killed it."""
    output = without_secrets(child_output.decode(errors="replace"))
    last_line = output[-MAX_CRASH_MESSAGE_CHARS:].strip().rpartition("\n")[2]
    reason: str | None = last_line
    if not last_line and exit_code < 0:
        reason = signal.strsignal(-exit_code)
    return Finding("failure", f"the check crashed: {reason}", "repair or reinstall what this check is about")


def _interrupt(pid: int, parent_socket: socket.socket) -> None:
    """Pass Ctrl-C on to the child, and give it a moment to remove its scratch files."""
    os.kill(pid, signal.SIGINT)
    parent_socket.settimeout(CLEAN_UP_SECONDS)
    with suppress(OSError):
        while parent_socket.recv(1 << 16):
            pass


def _kill(pid: int) -> int:
    """Kill the child and all that it started, and return its exit code. One that is stuck in the kernel is left."""
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    deadline = time.monotonic() + EXIT_SECONDS
    while True:
        ended_pid, status = os.waitpid(pid, os.WNOHANG)
        if ended_pid or time.monotonic() >= deadline:
            return os.waitstatus_to_exitcode(status)
        time.sleep(0.002)
