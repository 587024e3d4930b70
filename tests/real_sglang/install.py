"""Installs real SGLang for the CPU into this Python's environment: python install.py.

SGLang's own requirements are for CUDA. These are the ones that it needs to serve a small model without.
"""

import subprocess
import sys

ALONE = "sglang==0.5.23 compressed-tensors==0.18.0 xgrammar==0.2.7"
NEEDS = """
    aiohttp apache-tvm-ffi==0.1.11 dill einops fastapi gguf IPython jsonschema loguru ninja openai==2.8.0
    openai-harmony==0.0.4 orjson partial_json_parser pillow psutil pybase64 pydantic python-multipart pyzmq requests
    sentencepiece setproctitle soundfile tiktoken transformers==5.19.0 triton==3.6.* uvicorn uvloop zstandard
"""

if __name__ == "__main__":
    for arguments in (NEEDS, f"--no-deps {ALONE}"):
        # Most of these files are never imported, and compiling them all takes a minute.
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-compile", *arguments.split()], check=True)
