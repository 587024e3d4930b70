"""python -m tests.soak SECONDS, inside tests/real_mooncake/isolated. The logs are left in build/soak."""

import os
import shutil
import signal
import sys
from pathlib import Path

from tests.soak.run import soak

if __name__ == "__main__":
    # If the shell that started the soak exits, the kernel would hang up on whichever process is frozen just then.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    shutil.rmtree(logs := Path("build/soak").absolute(), ignore_errors=True)
    logs.mkdir(parents=True)
    verdict = soak(float(sys.argv[1]), logs, is_encrypted=bool(os.environ.get("SOAK_ENCRYPTED")))
    for check, (ok, text) in verdict.items():
        print(f"{'ok' if ok else 'FAILED':6}  {check:11}  {text}")
    sys.exit(not all(finding.ok for finding in verdict.values()))
