"""Lets the soak step the clock of the stores, and of no other process on this machine."""

import mmap
import os
import struct
import time

with open(os.environ["SOAK_CLOCK"], "rb") as _file:
    _step = mmap.mmap(_file.fileno(), 0, prot=mmap.PROT_READ)
_system_time = time.time
time.time = lambda: _system_time() + struct.unpack("d", _step)[0]
