"""Running servers, and commands as a container would."""

import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from tests.support.deploy_files import ROOT

KVLIFT = [sys.executable, "-m", "kvlift.cli"]


@contextmanager
def running(*words, **options):
    with subprocess.Popen([*map(str, words)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def get(url):
    """None until it answers with a success."""
    with suppress(OSError), build_opener(ProxyHandler({})).open(url, timeout=10) as page:
        return page.read().decode()
    return None


def confined(command, uid, mounts, variables=(), groups=(), read_only=()):
    """On a read-only root with this Python, where only `mounts` can be written, and with no capability."""
    system = [own for own in ("/usr", "/bin", "/lib", "/lib64", "/etc", "/sys") if Path(own).exists()]
    words = ["bwrap", "--die-with-parent", "--unshare-pid", "--proc", "/proc", "--dev", "/dev"]
    for inside, outside in mounts.items():
        words += ["--dir", Path(inside).parent, "--ro-bind" if inside in read_only else "--bind", outside, inside]
    for own in (*system, sys.base_prefix, sys.prefix, ROOT / "src"):
        words += [*(word for above in reversed(Path(own).parents) for word in ("--dir", above)), "--ro-bind", own, own]
    words += ["--remount-ro", "/", "--chdir", "/", "--clearenv"]
    for name, value in {"PATH": "/usr/bin:/bin", "PYTHONPATH": ROOT / "src", **dict(variables)}.items():
        words += ["--setenv", name, value]
    member = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    user = ["setpriv", f"--reuid={uid}", f"--regid={uid}", member, "--no-new-privs"] if uid else []
    program, *arguments = command
    return [*map(str, [*words, *user, *(KVLIFT if Path(program).name == "kvlift" else [program]), *arguments])]
