"""The few CUDA driver calls that the mover needs, through ctypes.

Going around torch and Triton's launcher buys three things. Calls that only enqueue keep the GIL: beside
a busy engine thread, each release can cost 5 ms, and a GiB loads in 14. A launch takes microseconds.
And no C compiler is needed at run time.
"""

import ctypes
import mmap
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kvlift.errors import LayoutError
from kvlift.transfer.codec import Array
from kvlift.transfer.mover import DeviceError

_MAX_ARGUMENTS = 16
_NOT_READY = 600
_STREAM_NON_BLOCKING = 1
_EVENT_BLOCKING_SYNC, _EVENT_DISABLE_TIMING = 1, 2
_REGISTER_PORTABLE_AND_MAPPED = 3
_CAN_USE_HOST_POINTER = 91
_CAPTURE_MODE_RELAXED = 2


class Kernel(NamedTuple):
    function: Any
    threads: int
    shared: int


class Event:
    def __init__(self, driver: "Driver", handle: int) -> None:
        self._driver = driver
        self.handle = handle

    def done(self) -> bool:
        return bool(self._driver.enqueue("cuEventQuery", self.handle, allow=_NOT_READY) != _NOT_READY)

    def synchronize(self) -> None:
        self._driver.block("cuEventSynchronize", self.handle)

    def __del__(self) -> None:
        # The driver defers this while a stream still waits for the event. A failed device can't be helped.
        self._driver.entry("cuEventDestroy_v2", 1)(self.handle)


class Stream:
    """Work that runs in order. One thread at a time may launch on it."""

    def __init__(self, driver: "Driver", handle: int) -> None:
        self._driver = driver
        self.handle = handle

    def record(self, event: Event | None = None) -> Event:
        """Move `event`, or a new one, behind all that is queued. Waits that are already queued don't move."""
        event = event or self._driver.event()
        self._driver.enqueue("cuEventRecord", event.handle, self.handle)
        return event

    def wait(self, event: Event) -> None:
        self._driver.enqueue("cuStreamWaitEvent", self.handle, event.handle, 0)

    def launch(self, kernel: Kernel, x: int, y: int, arguments: Sequence[int]) -> None:
        values, pointers = self._arguments
        # Triton appends arguments of its own, for scratch memory that these kernels don't use. They stay 0.
        values[:] = [*arguments, *[0] * (_MAX_ARGUMENTS - len(arguments))]
        shape = x, y, 1, kernel.threads, 1, 1, kernel.shared
        self._driver.enqueue("cuLaunchKernel", kernel.function, *shape, self.handle, pointers, None)

    @cached_property
    def _arguments(self) -> tuple[Any, Any]:
        first = ctypes.addressof(values := (c_uint64 * _MAX_ARGUMENTS)())
        return values, (c_void_p * _MAX_ARGUMENTS)(*range(first, first + 8 * _MAX_ARGUMENTS, 8))


class OwnStream(Stream):
    def __init__(self, driver: "Driver") -> None:
        # The highest priority: our kernels are brief, and the link idles while one waits its turn.
        super().__init__(driver, driver.create("cuStreamCreateWithPriority", _STREAM_NON_BLOCKING, -100))

    def copy(self, target: int, source: int, size: int, pinned: bool = True) -> None:
        (self._driver.enqueue if pinned else self._driver.block)("cuMemcpyAsync", target, source, size, self.handle)

    def zero(self, address: int, size: int) -> None:
        self._driver.enqueue("cuMemsetD32Async", address, 0, size // 4, self.handle)

    def synchronize(self) -> None:
        self._driver.block("cuStreamSynchronize", self.handle)

    def close(self) -> None:
        self._driver.enqueue("cuStreamDestroy_v2", self.handle)


class _ThreadSetup(threading.local):
    """Its `__init__` runs once in each thread that reads `done`.

    While an engine captures a CUDA graph, a wait or an allocation in any other thread spoils the capture, unless
    that thread is in relaxed mode. The program's own threads keep the mode that they have.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        if threading.current_thread().name.startswith("kvlift"):
            library.cuThreadExchangeStreamCaptureMode(byref(c_int(_CAPTURE_MODE_RELAXED)))
        self.done = True


class Driver:
    """One GPU. Everything but an event's methods must be called within `with driver:`."""

    def __init__(self, device: torch.device) -> None:
        if torch.version.hip:
            raise LayoutError("kvlift supports NVIDIA GPUs only")
        self.device = device
        self._libraries = {False: ctypes.PyDLL("libcuda.so.1"), True: ctypes.CDLL("libcuda.so.1")}
        self._thread_setup = _ThreadSetup(self._libraries[False])
        self._entries: dict[tuple[str, bool], Callable[..., int]] = {}
        self._kernels: dict[object, Kernel] = {}
        self._context = self.create("cuDevicePrimaryCtxRetain", device.index)
        self.maps_host_memory = bool(self.create("cuDeviceGetAttribute", _CAN_USE_HOST_POINTER, device.index))

    def __enter__(self) -> None:
        self.enqueue("cuCtxPushCurrent_v2", self._context)

    def __exit__(self, *_: object) -> None:
        self.create("cuCtxPopCurrent_v2")

    def event(self, sleeping: bool = False) -> Event:
        """Whoever waits for a `sleeping` event leaves their core idle; for any other, they spin."""
        return Event(self, self.create("cuEventCreate", _EVENT_DISABLE_TIMING | sleeping * _EVENT_BLOCKING_SYNC))

    def stream(self) -> OwnStream:
        return OwnStream(self)

    def callers_stream(self) -> Stream:
        # What Triton's own launcher asks, and many times quicker than `torch.cuda.current_stream`.
        return Stream(self, torch._C._cuda_getCurrentRawStream(self.device.index))

    def allocate(self, size: int) -> torch.Tensor:
        memory = torch.empty(size, dtype=torch.uint8, device=self.device)
        # torch reuses memory in the order of its own stream, which ours don't follow.
        torch.cuda.current_stream(self.device).synchronize()
        return memory

    def upload(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(self.device)

    def pinned(self, size: int) -> Array:
        """Host memory that the GPU can reach. The caller must `unpin` it."""
        region = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        region.madvise(mmap.MADV_DONTFORK)
        memory = np.frombuffer(region, np.uint8)
        self.pin(memory.ctypes.data, size)
        return memory

    def mapped(self, memory: Array) -> torch.Tensor:
        """Host memory as a tensor of this GPU. It stays pinned for as long as the tensor, or a view of it, lives."""
        self.pin(memory.ctypes.data, memory.nbytes)
        return torch.as_tensor(_Mapped(self, memory), device=self.device)

    def pin(self, address: int, size: int) -> None:
        self.block("cuMemHostRegister_v2", address, size, _REGISTER_PORTABLE_AND_MAPPED)

    def unpin(self, address: int) -> None:
        self.block("cuMemHostUnregister", address)

    def kernel(self, source: Any, warps: int, **constants: int) -> Kernel:
        """Compile a Triton function all of whose other arguments are 64-bit integers, once."""
        key = source, warps, *constants.items()
        if key not in self._kernels:
            major, minor = torch.cuda.get_device_capability(self.device)
            compiled = compile_kernel(source, warps, constants, 10 * major + minor)
            module = self.create("cuModuleLoadData", compiled.asm["cubin"])
            function = self.create("cuModuleGetFunction", module, compiled.metadata.name.encode())
            self._kernels[key] = Kernel(function, 32 * warps, compiled.metadata.shared)
        return self._kernels[key]

    def enqueue(self, name: str, *arguments: object, allow: int = 0) -> int:
        """Make a call that returns at once, keeping the GIL."""
        status = self.entry(name, len(arguments))(*arguments)
        if status and status != allow:
            raise self._error(name, status)
        return status

    def block(self, name: str, *arguments: object) -> None:
        if status := self.entry(name, len(arguments), releases_gil=True)(*arguments):
            raise self._error(name, status)

    def create(self, name: str, *arguments: object) -> int:
        """Make a call whose first argument receives its result."""
        result = c_void_p()
        self.enqueue(name, byref(result), *arguments)
        return result.value or 0

    def entry(self, name: str, arity: int, releases_gil: bool = False) -> Callable[..., int]:
        _ = self._thread_setup.done
        if (entry := self._entries.get((name, releases_gil))) is None:
            function = self._libraries[releases_gil][name]
            # Every argument is an integer or a pointer, and the 64-bit ABIs give each a whole slot.
            function.argtypes, function.restype = [c_void_p] * arity, c_int
            entry = self._entries[name, releases_gil] = function
        return entry

    def _error(self, name: str, status: int) -> DeviceError:
        text = c_char_p()
        self.entry("cuGetErrorString", 2)(status, byref(text))
        return DeviceError(f"{name}: {(text.value or b'unknown error').decode()} ({status})")


class _Mapped:
    def __init__(self, driver: Driver, memory: Array) -> None:
        self.__cuda_array_interface__ = {**memory.__array_interface__, "version": 2}
        weakref.finalize(self, self._unpin, driver, memory).atexit = False

    @staticmethod
    def _unpin(driver: Driver, memory: Array) -> None:
        with driver:
            driver.block("cuCtxSynchronize")
            driver.unpin(memory.ctypes.data)


driver_for = cache(Driver)


def compile_kernel(source: Any, warps: int, constants: dict[str, int], capability: int) -> Any:
    signature = {name: "constexpr" if name in constants else "i64" for name in source.arg_names}
    target = GPUTarget("cuda", capability, 32)
    return triton.compile(ASTSource(source, signature, constants), target=target, options={"num_warps": warps})
