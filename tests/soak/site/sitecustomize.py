"""Lets the soak step the clock of the stores, and of no other process on this machine, and see their tables."""

import mmap
import os
import signal
import struct
import time

import store_tables

with open(os.environ["SOAK_CLOCK"], "rb") as _file:
    _step = mmap.mmap(_file.fileno(), 0, prot=mmap.PROT_READ)
_system_time = time.time
time.time = lambda: _system_time() + struct.unpack("d", _step)[0]
signal.signal(signal.SIGUSR1, store_tables.write_sizes)
