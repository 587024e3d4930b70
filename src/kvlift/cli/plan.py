"""`kvlift plan`: how much RAM and disk a trace of requests can use."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from importlib.util import find_spec
from os.path import expanduser
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from kvlift.cli.flags import AsJson
from kvlift.cli.terminal import one_line
from kvlift.config import Settings
from kvlift.errors import UsageError
from kvlift.tools.plan.model import read_model
from kvlift.tools.plan.sweep import REPLAYS, CapacityResult, default_capacities, measure
from kvlift.tools.plan.trace import ANY_BLOCK_TOKENS, Trace, read_trace
from kvlift.units import format_size, parse_size

BF16_PACKING_RATIO = 1.46
FP8_PACKING_RATIO = 1.26
"""For fp8 e4m3."""
MAX_CAPACITY = 1 << 62
PLOT_SUFFIXES = (".svg", ".png", ".pdf")
LOG_SECONDS = 2.0
MOONCAKE_BLOCK_TOKENS = 512


def plan(
    path: Annotated[Path, typer.Argument(metavar="TRACE", help="JSON Lines, as Mooncake's or from trace_path.")],
    capacity_blocks: Annotated[
        list[int] | None, typer.Option(metavar="N", min=1, max=MAX_CAPACITY, help="A capacity in the trace's blocks.")
    ] = None,
    host_size: Annotated[str | None, typer.Option(metavar="SIZE", help="A capacity of RAM, such as 64GB.")] = None,
    disk_size: Annotated[str | None, typer.Option(metavar="SIZE", help="A capacity of disk, such as 2TB.")] = None,
    gpu_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="vLLM's own KV cache on all its GPUs, to plan for both together.")
    ] = None,
    gpu_blocks: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=MAX_CAPACITY, help="Or that cache in the trace's blocks.")
    ] = None,
    model: Annotated[
        Path | None, typer.Option(metavar="CONFIG", help="A model's config.json or folder, for a token's size.")
    ] = None,
    token_size: Annotated[str | None, typer.Option(metavar="SIZE", help="Or that size, such as 128KB.")] = None,
    block_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=1 << 20, help="A block's tokens, if the trace won't say."),
    ] = None,
    packing_ratio: Annotated[
        float | None,
        typer.Option(help=f"How much more fits when packed: {BF16_PACKING_RATIO}, or {FP8_PACKING_RATIO} for fp8."),
    ] = None,
    policy: Annotated[str | None, typer.Option(metavar="NAME", help=f"Only one of {', '.join(REPLAYS)}.")] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"Draw a chart: {', '.join(PLOT_SUFFIXES)}.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Replay a trace of requests through the store's eviction, and show the hit ratio for each capacity."""
    main_policy: str = Settings().eviction
    if policy is not None:
        main_policy = policy.strip().lower()
    if main_policy not in REPLAYS:
        raise UsageError(f"--policy must be one of {', '.join(REPLAYS)}, not {policy!r}")
    if packing_ratio is not None and not 1 <= packing_ratio <= 100:
        raise UsageError(f"--packing-ratio must be from 1 to 100, not {packing_ratio}")
    if model and token_size:
        raise UsageError("give --model or --token-size, not both")
    if gpu_size is not None and gpu_blocks:
        raise UsageError("give --gpu-size or --gpu-blocks, not both")
    if plot:
        plot = _expand_home(plot)
        _check_plot_path(plot)
    size_by_flag = {}
    if host_size is not None:
        size_by_flag["--host-size"] = _parse_size_flag("--host-size", host_size)
    if disk_size is not None:
        size_by_flag["--disk-size"] = _parse_size_flag("--disk-size", disk_size)
    gpu_bytes = None
    if gpu_size is not None:
        gpu_bytes = _parse_size_flag("--gpu-size", gpu_size)
    token_bytes, usual_packing_ratio = _token_bytes_and_packing(model, token_size)
    packing_ratio = packing_ratio or usual_packing_ratio

    trace = _read_trace(_expand_home(path))
    block_bytes = _block_bytes(trace, token_bytes, block_tokens)
    if gpu_bytes:
        gpu_blocks = _blocks_in("--gpu-size", gpu_bytes, block_bytes)
    requested_rows = _requested_rows(capacity_blocks or [], size_by_flag, block_bytes)
    rows = requested_rows or default_capacities(trace, block_bytes)
    is_one_capacity = len(requested_rows) == 1
    policies = list(REPLAYS)
    if policy or (as_json and is_one_capacity):
        policies = [main_policy]
    # Packing fits more blocks into a size, but doesn't change a capacity that is given in blocks.
    is_only_blocks = bool(capacity_blocks) and not size_by_flag
    with _progress("Replaying") as advance:
        gpu_hit_ratio = measure(
            trace, rows, policies, None if is_only_blocks else packing_ratio, gpu_blocks or 0, advance
        )

    if plot:
        _draw(rows, trace, one_line(path.name), plot)
    if as_json:
        report = _report(trace, block_bytes, main_policy, rows, is_one_capacity)
        print(json.dumps(report | {"gpu_blocks": gpu_blocks, "gpu_hit_ratio": gpu_hit_ratio}))
    else:
        _print_results(trace, rows, packing_ratio, gpu_blocks, gpu_hit_ratio)


def _expand_home(path: Path) -> Path:
    """`Path.expanduser` would raise for the ~ of an unknown user."""
    return Path(expanduser(path))


def _print_notice(notice: str) -> None:
    print(f"kvlift: {notice}", file=sys.stderr)


def _parse_size_flag(flag: str, text: str) -> int:
    try:
        size = parse_size(text)
    except ValueError as problem:
        raise UsageError(f"{flag}: {problem}") from None
    if not 0 < size <= MAX_CAPACITY:
        raise UsageError(f"{flag}: write a size from 1 byte to {format_size(MAX_CAPACITY)}")
    return size


def _token_bytes_and_packing(model: Path | None, token_size: str | None) -> tuple[int | None, float]:
    """The bytes of one token's KV, if a flag tells them, and the usual packing ratio of such KV."""
    token_bytes = None
    if token_size is not None:
        token_bytes = _parse_size_flag("--token-size", token_size)
    if not model:
        return token_bytes, BF16_PACKING_RATIO
    kv = read_model(_expand_home(model))
    for notice in kv.notices:
        _print_notice(notice)
    packing_ratio = FP8_PACKING_RATIO if kv.is_fp8 else BF16_PACKING_RATIO
    return kv.token_bytes, packing_ratio


def _read_trace(path: Path) -> Trace:
    with _progress("Reading") as advance:
        trace = read_trace(path, lambda: advance(None))
    for notice, line_number in trace.notices.items():
        _print_notice(f"at line {line_number} {notice}")
    return trace


def _block_bytes(trace: Trace, token_bytes: int | None, given_block_tokens: int | None) -> int | None:
    """The size of one of the trace's blocks. None if neither the flags nor the trace tell it."""
    if not token_bytes:
        return trace.block_bytes
    if trace.block_bytes and not given_block_tokens:
        raise UsageError("this trace's blocks are a store's chunks: give --block-tokens, or leave the token's size out")
    return token_bytes * _block_tokens(trace, given_block_tokens)


def _block_tokens(trace: Trace, given: int | None) -> int:
    """The tokens in one block: as given, or else as in Mooncake's traces, or else as this trace's lengths imply."""
    possible = trace.block_tokens
    evidence = f"the trace's input_length and block_size show {_describe_range(possible)} tokens a block"
    if given:
        if given not in possible:
            _print_notice(f"--block-tokens is {given}, but {evidence}")
        return given
    if MOONCAKE_BLOCK_TOKENS in possible:
        if possible == ANY_BLOCK_TOKENS:
            _print_notice(
                f"the trace has no input_length, so a block counts as {MOONCAKE_BLOCK_TOKENS} tokens: "
                "see --block-tokens"
            )
        return MOONCAKE_BLOCK_TOKENS
    if len(possible) != 1:
        raise UsageError(f"{evidence}: give --block-tokens")
    _print_notice(evidence)
    return possible[0]


def _describe_range(numbers: range) -> str:
    if not numbers:
        return "no one number of"
    if len(numbers) == 1:
        return str(numbers[0])
    return f"{numbers[0]} to {numbers[-1]}"


def _requested_rows(
    capacity_blocks: list[int], size_by_flag: dict[str, int], block_bytes: int | None
) -> list[CapacityResult]:
    """A row for each capacity that the flags give, the smallest first."""
    rows = []
    for num_blocks in capacity_blocks:
        if block_bytes:
            rows.append(CapacityResult(num_blocks, num_blocks * block_bytes))
        else:
            rows.append(CapacityResult(num_blocks, None))
    for flag, size in size_by_flag.items():
        rows.append(CapacityResult(_blocks_in(flag, size, block_bytes), size, is_disk=flag == "--disk-size"))
    return sorted(rows, key=lambda row: row.capacity_blocks)


def _blocks_in(flag: str, size: int, block_bytes: int | None) -> int:
    if not block_bytes:
        raise UsageError(f"{flag} needs --model or --token-size, since the trace doesn't say how large a block is")
    if size < block_bytes:
        raise UsageError(f"{flag} is {format_size(size)}, but one block takes {format_size(block_bytes)}")
    return size // block_bytes


def _check_plot_path(path: Path) -> None:
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise UsageError(f"--plot: the file's name must end in one of {', '.join(PLOT_SUFFIXES)}")
    if not path.parent.is_dir():
        raise UsageError(f"--plot: there is no folder {str(path.parent)!r}")
    if not find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: pip install matplotlib")


def _draw(rows: Sequence[CapacityResult], trace: Trace, title: str, path: Path) -> None:
    from kvlift.tools.plan.chart import draw

    try:
        draw(rows, trace.ceiling, title, path)
    except OSError as error:
        raise UsageError(f"--plot: can't write {str(path)!r}: {error.strerror}") from None


@contextmanager
def _progress(activity: str) -> Iterator[Callable[[float | None], None]]:
    """Yield a function to call with the fraction done, or None. A terminal gets a bar, and a log gets lines."""
    console = Console(stderr=True)
    last_logged = time.monotonic()

    def advance(fraction: float | None) -> None:
        nonlocal last_logged
        if console.is_terminal:
            if fraction is not None:
                bar.update(task, completed=fraction, total=1)
        elif time.monotonic() > last_logged + LOG_SECONDS:
            last_logged = time.monotonic()
            line = activity
            if fraction is not None:
                line += f": {fraction:.0%}"
            print(line, file=sys.stderr)

    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(activity, total=None)
        yield advance


def _report(
    trace: Trace, block_bytes: int | None, policy: str, rows: Sequence[CapacityResult], is_one_capacity: bool
) -> dict[str, object]:
    return {
        "requests": len(trace.requests),
        "blocks": trace.blocks,
        "unique_blocks": trace.unique_blocks,
        "block_bytes": block_bytes,
        "ceiling": trace.ceiling,
        "policy": policy,
        "hit_ratio": rows[0].hit_ratios[policy] if is_one_capacity else None,
        "rows": [asdict(row) for row in rows],
    }


def _print_results(
    trace: Trace, rows: Sequence[CapacityResult], packing_ratio: float, gpu_blocks: int | None, gpu_hit_ratio: float
) -> None:
    print(f"{len(trace.requests):,} requests name {trace.blocks:,} blocks, of which {trace.unique_blocks:,} differ.")
    print(f"With room for them all, {trace.ceiling:.1%} would hit.")
    if gpu_blocks:
        print(f"The GPU's {gpu_blocks:,} blocks serve {gpu_hit_ratio:.1%}. The store serves, besides:")
        _print_table(rows, packing_ratio, is_store_only=True)
        print("Both together:")
    _print_table(rows, packing_ratio)


def _print_table(rows: Sequence[CapacityResult], packing_ratio: float, is_store_only: bool = False) -> None:
    table = Table(box=None)
    first_row = rows[0]
    headings = ["blocks"]
    if first_row.capacity_bytes:
        headings.append("size")
    headings.extend(first_row.hit_ratios)
    if first_row.packed_hit_ratios:
        headings.extend(f"{policy}\npacked" for policy in first_row.packed_hit_ratios)
    if first_row.packed_hit_ratios and not is_store_only:
        table.caption = f"Packed, {packing_ratio:g} times as many blocks fit."
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        cells = [f"{row.capacity_blocks:,}"]
        if row.capacity_bytes:
            cells.append(format_size(row.capacity_bytes))
        ratios = [*row.hit_ratios.values(), *row.packed_hit_ratios.values()]
        if is_store_only:
            ratios = [*row.store_hit_ratios.values(), *row.packed_store_hit_ratios.values()]
        for ratio in ratios:
            cells.append(f"{ratio:.1%}")
        table.add_row(*cells)
    Console().print(table)
