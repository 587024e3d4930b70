"""The source of the released kvlift, from git's history, for tests that open what it really stored."""

import io
import subprocess
import tarfile
from pathlib import Path

from tests.support import ROOT

RELEASE = "07e2d2f"


def unpack_release(folder):
    """Returns the folder to put first on a child's PYTHONPATH."""
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"this test needs a full clone: {archive.stderr.decode()}"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return Path(folder, "src")
