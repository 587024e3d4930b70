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
from kvlift.tools.plan.sweep import REPLAYS, Row, doublings, measure
from kvlift.tools.plan.trace import ANY_BLOCK_TOKENS, Trace, read_trace
from kvlift.units import format_size, parse_size

PACKING, FP8_PACKING = 1.46, 1.06
"""Of bf16 KV, and of fp8 e4m3."""
MOST = 1 << 62
PLOTS = (".svg", ".png", ".pdf")
LOG_SECONDS = 2.0
BLOCK_TOKENS = 512
"""Of Mooncake's traces."""


def plan(
    path: Annotated[Path, typer.Argument(metavar="TRACE", help="JSON Lines, as Mooncake's or from trace_path.")],
    capacity_blocks: Annotated[
        list[int] | None, typer.Option(metavar="N", min=1, max=MOST, help="A capacity in the trace's blocks.")
    ] = None,
    host_size: Annotated[str | None, typer.Option(metavar="SIZE", help="A capacity of RAM, such as 64GB.")] = None,
    disk_size: Annotated[str | None, typer.Option(metavar="SIZE", help="A capacity of disk, such as 2TB.")] = None,
    model: Annotated[
        Path | None, typer.Option(metavar="CONFIG", help="A model's config.json or folder, for a token's size.")
    ] = None,
    token_size: Annotated[str | None, typer.Option(metavar="SIZE", help="Or that size, such as 128KB.")] = None,
    block_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=1 << 20, help="A block's tokens, if the trace won't say."),
    ] = None,
    packing_ratio: Annotated[
        float | None, typer.Option(help=f"How much more fits when packed: {PACKING}, or {FP8_PACKING} for fp8.")
    ] = None,
    policy: Annotated[str | None, typer.Option(metavar="NAME", help=f"Only one of {', '.join(REPLAYS)}.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help=f"Draw a chart: {', '.join(PLOTS)}.")] = None,
    as_json: AsJson = False,
) -> None:
    """Replay a trace of requests through the store's eviction, and show the hit ratio for each capacity."""
    chosen = Settings().eviction if policy is None else policy.strip().lower()
    if chosen not in REPLAYS:
        raise UsageError(f"--policy must be one of {', '.join(REPLAYS)}, not {policy!r}")
    if packing_ratio is not None and not 1 <= packing_ratio <= 100:
        raise UsageError(f"--packing-ratio must be from 1 to 100, not {packing_ratio}")
    if model and token_size:
        raise UsageError("give --model or --token-size, not both")
    if plot:
        _check_plot(plot := Path(expanduser(plot)))
    flags = {"--host-size": host_size, "--disk-size": disk_size}
    sizes = {flag: _size(flag, size) for flag, size in flags.items() if size is not None}
    token_bytes = None if token_size is None else _size("--token-size", token_size)
    if model:
        kv = read_model(Path(expanduser(model)))
        token_bytes = kv.token_bytes
        packing_ratio = packing_ratio or (FP8_PACKING if kv.is_fp8 else None)
        for notice in kv.notices:
            _say(notice)
    packing_ratio = packing_ratio or PACKING

    with _progress("Reading") as advance:
        trace = read_trace(Path(expanduser(path)), lambda: advance(None))
    for notice, line in trace.notices.items():
        _say(f"at line {line} {notice}")
    if token_bytes and trace.block_bytes and not block_tokens:
        raise UsageError("this trace's blocks are a store's chunks: give --block-tokens, or leave the token's size out")
    block_bytes = token_bytes * _block_tokens(trace, block_tokens) if token_bytes else trace.block_bytes
    asked = [Row(blocks, block_bytes and blocks * block_bytes) for blocks in capacity_blocks or ()]
    asked += [_row_of(flag, size, block_bytes) for flag, size in sizes.items()]
    rows = sorted(asked, key=lambda row: row.capacity_blocks) or doublings(trace, block_bytes)
    policies = [chosen] if policy or (as_json and len(rows) == len(asked) == 1) else [*REPLAYS]
    with _progress("Replaying") as advance:
        measure(trace, rows, policies, packing_ratio if sizes or not asked else None, advance)

    if plot:
        _draw(rows, trace, one_line(path.name), plot)
    if as_json:
        print(json.dumps(_report(trace, block_bytes, chosen, rows, single=len(asked) == 1)))
    else:
        _show(trace, rows, packing_ratio)


def _say(notice: str) -> None:
    print(f"kvlift: {notice}", file=sys.stderr)


def _block_tokens(trace: Trace, given: int | None) -> int:
    allowed = trace.block_tokens
    shown = f"{allowed[0]} to {allowed[-1]}" if len(allowed) > 1 else str(allowed[0]) if allowed else "no one number of"
    evidence = f"the trace's input_length and block_size show {shown} tokens a block"
    if given:
        if given not in allowed:
            _say(f"--block-tokens is {given}, but {evidence}")
        return given
    if BLOCK_TOKENS in allowed:
        if allowed == ANY_BLOCK_TOKENS:
            _say(f"the trace has no input_length, so a block counts as {BLOCK_TOKENS} tokens: see --block-tokens")
        return BLOCK_TOKENS
    if len(allowed) != 1:
        raise UsageError(f"{evidence}: give --block-tokens")
    _say(evidence)
    return allowed[0]


def _size(flag: str, text: str) -> int:
    try:
        if not 0 < (size := parse_size(text)) <= MOST:
            raise ValueError(f"write a size from 1 byte to {format_size(MOST)}")
    except ValueError as problem:
        raise UsageError(f"{flag}: {problem}") from None
    return size


def _row_of(flag: str, size: int, block_bytes: int | None) -> Row:
    if not block_bytes:
        raise UsageError(f"{flag} needs --model or --token-size, since the trace doesn't say how large a block is")
    if size < block_bytes:
        raise UsageError(f"{flag} is {format_size(size)}, but one block takes {format_size(block_bytes)}")
    return Row(size // block_bytes, size)


def _check_plot(path: Path) -> None:
    if path.suffix.lower() not in PLOTS:
        raise UsageError(f"--plot: the file's name must end in one of {', '.join(PLOTS)}")
    if not path.parent.is_dir():
        raise UsageError(f"--plot: there is no folder {str(path.parent)!r}")
    if not find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: pip install matplotlib")


def _draw(rows: Sequence[Row], trace: Trace, title: str, path: Path) -> None:
    from kvlift.tools.plan.chart import draw

    try:
        draw(rows, trace.ceiling, title, path)
    except OSError as error:
        raise UsageError(f"--plot: can't write {str(path)!r}: {error.strerror}") from None


@contextmanager
def _progress(what: str) -> Iterator[Callable[[float | None], None]]:
    """Yields what to call with the fraction done, if that is known. A terminal gets a bar, and a log gets lines."""
    console, logged = Console(stderr=True), time.monotonic()

    def advance(done: float | None) -> None:
        nonlocal logged
        if console.is_terminal and done is not None:
            bar.update(task, completed=done, total=1)
        elif not console.is_terminal and time.monotonic() > logged + LOG_SECONDS:
            logged = time.monotonic()
            print(what if done is None else f"{what}: {done:.0%}", file=sys.stderr)

    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(what, total=None)
        yield advance


def _report(trace: Trace, block_bytes: int | None, policy: str, rows: Sequence[Row], single: bool) -> dict[str, object]:
    return {
        "requests": len(trace.requests),
        "blocks": trace.blocks,
        "unique_blocks": trace.unique_blocks,
        "block_bytes": block_bytes,
        "ceiling": trace.ceiling,
        "policy": policy,
        "hit_ratio": rows[0].hit_ratios[policy] if single else None,
        "rows": [*map(asdict, rows)],
    }


def _show(trace: Trace, rows: Sequence[Row], packing: float) -> None:
    print(f"{len(trace.requests):,} requests name {trace.blocks:,} blocks, of which {trace.unique_blocks:,} differ.")
    print(f"With room for them all, {trace.ceiling:.1%} would hit.")
    packed = [f"{policy}\npacked" for policy in rows[0].packed_hit_ratios]
    table = Table(caption=f"Packed, {packing:g} times as many blocks fit." if packed else None, box=None)
    for heading in ["blocks", *["size"] * bool(rows[0].capacity_bytes), *rows[0].hit_ratios, *packed]:
        table.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        size = [format_size(row.capacity_bytes)] if row.capacity_bytes else []
        ratios = [*row.hit_ratios.values(), *row.packed_hit_ratios.values()]
        table.add_row(f"{row.capacity_blocks:,}", *size, *(f"{ratio:.1%}" for ratio in ratios))
    Console().print(table)
