"""Installs real SGLang for the CPU into this Python's environment: python install.py [RELEASE].

SGLang's own requirements are for CUDA. These are the ones that it needs to serve a small model without.
An older RELEASE, installed afterwards, gets a folder of its own that goes first on PYTHONPATH.
"""

import subprocess
import sys
from pathlib import Path

ALONE = "sglang==1.0.1 compressed-tensors==0.18.0 xgrammar==0.2.7"
NEEDS = """
    aiohttp apache-tvm-ffi==0.1.11 blake3 dill einops fastapi gguf IPython jsonschema loguru meteorjson ninja
    openai==2.8.0 openai-harmony==0.0.4 orjson partial_json_parser pillow psutil pybase64 pydantic python-multipart
    pyzmq requests sentencepiece setproctitle soundfile tiktoken transformers==5.19.0 triton==3.6.* uvicorn uvloop
    zstandard
"""


def install(*arguments):
    # Most of these files are never imported, and compiling them all takes a minute.
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-compile", *arguments], check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        release = sys.argv[1]
        install("--no-deps", "--upgrade", "--target", Path(sys.prefix, "releases", release), f"sglang=={release}")
    else:
        install(*NEEDS.split())
        install("--no-deps", *ALONE.split())
