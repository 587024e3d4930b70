"""python -m tests.fuzz TARGET [libFuzzer's flags]. The corpus, and any input that fails, are left in build/fuzz."""

import random
import sys
from importlib import import_module
from pathlib import Path

import atheris

LONGEST = 384

if __name__ == "__main__":
    program, name, *flags = sys.argv
    with atheris.instrument_imports(include=["kvlift"]):
        module = import_module(f"tests.fuzz.{name}")
    (corpus := Path("build/fuzz", name)).mkdir(parents=True, exist_ok=True)
    # Any bytes are a series of choices, and noise makes far more varied ones than libFuzzer's first mutations do.
    for seed in range(256):
        (corpus / f"seed-{seed}").write_bytes(random.Random(seed).randbytes(seed * LONGEST // 256))
    # Given a file, libFuzzer runs that one input.
    inputs = [] if any(not flag.startswith("-") for flag in flags) else [str(corpus)]
    with module.target() as run:
        defaults = [f"-artifact_prefix={corpus}-", "-timeout=30", f"-max_len={LONGEST}", "-len_control=0"]
        atheris.Setup([program, *defaults, *flags, *inputs], run)
        atheris.Fuzz()
