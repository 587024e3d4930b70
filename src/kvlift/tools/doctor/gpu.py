"""The GPUs that torch sees, and their links."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from kvlift.config import Settings
from kvlift.host import numa
from kvlift.tools.doctor.finding import Finding
from kvlift.units import MIB, format_size

PROBE_BYTES = 64 * MIB


def check(settings: Settings, root: Path = Path("/")) -> Iterator[Finding]:
    if not find_spec("torch"):
        yield Finding("note", "torch is not installed, which is enough for `kvlift serve`")
        return
    import torch

    if not torch.cuda.is_available():
        yield _absent(torch.__version__, bool(torch.version.cuda), len(numa.gpus(root)))
        return
    if torch.version.hip:
        yield Finding("failure", "kvlift supports NVIDIA GPUs only", "use it with KV on the CPU, or on another host")
        return
    if not find_spec("triton"):
        yield Finding("failure", "Triton is not installed", "reinstall torch with its dependencies")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        yield _link(f"GPU {index}, {gpu.name} with {format_size(gpu.total_memory)}", numa.address_of(gpu), root)
    load, save = _rates()
    yield Finding("ok", f"a plain copy goes to GPU 0 at {load / 1e9:.1f} GB/s, and back at {save / 1e9:.1f}")
    if not settings.pin_memory:
        yield Finding("warning", "pin_memory is off, so copies are several times slower", "turn it on")


def _absent(version: str, built_for_cuda: bool, on_the_bus: int) -> Finding:
    if not on_the_bus:
        return Finding("note", f"no GPU: torch {version} runs on the CPU, and so does kvlift")
    if built_for_cuda:
        advice = "check `nvidia-smi`, CUDA_VISIBLE_DEVICES, and that the container was given a GPU"
    else:
        advice = "install a CUDA build of torch"
    return Finding("warning", f"no GPU: the host has {on_the_bus}, but torch {version} sees none", advice)


def _link(gpu: str, address: str, root: Path) -> Finding:
    # The present speed says nothing, since an idle GPU lowers it. It keeps its lanes.
    names = "max_link_speed", "current_link_width", "max_link_width"
    try:
        speed, lanes, most = ((root / "sys/bus/pci/devices" / address / name).read_text().strip() for name in names)
    except OSError:
        return Finding("ok", gpu)
    if not (lanes.isdecimal() and most.isdecimal() and 0 < int(lanes) <= int(most) <= 32):
        return Finding("ok", gpu)
    if int(lanes) < int(most):
        return Finding("warning", f"{gpu}, has {lanes} of its {most} PCIe lanes", f"reseat it, or use an x{most} slot")
    return Finding("ok", f"{gpu}, on {lanes} lanes of up to {speed}")


def _rates() -> tuple[float, float]:
    import torch

    from kvlift.tools.bench import Link, timed

    link = Link(PROBE_BYTES, torch.device("cuda", 0))
    load, save = (PROBE_BYTES / min(timed(way) for _ in range(5)) for way in (link.load, link.save))
    return load, save
