"""The swapper for a model on the CPU, and the plainest statement of what the kernels do."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvlift.sparse.host import HostPool
from kvlift.sparse.tables import NOTHING, Tables
from kvlift.transfer.codec import Array


class CpuSwapper:
    def __init__(self, tables: Tables, pool: HostPool) -> None:
        self._tables, self._pool, self._shape = tables, pool, tables.shape
        self.host = pool.memory[pool.front :].view(self._shape.layers, -1, self._shape.row_bytes)

    def edit(self, edits: Array) -> None:
        self._tables.words.numpy()[edits[0]] = edits[1]

    def append(self, layer: int, rows: Tensor) -> None:
        targets = self._tables.targets[: len(rows)]
        self._tables.rows[layer, targets[targets != NOTHING]] = rows.view(torch.uint8)[targets != NOTHING]

    def resolve(self, plan: int, positions: Tensor) -> None:
        tables = self._tables
        found = tables.found[: positions.numel()].view(len(positions), -1).fill_(NOTHING)
        entries = zip(positions.flatten(1), found, tables.slots.tolist(), tables.lengths.tolist(), strict=False)
        for asked, answer, slot, length in entries:
            valid = (asked >= 0) & (asked < length)
            rows, away = self._find(slot, asked[valid])
            tables.totals[0] += len(rows) - away.sum()
            if length:
                rows[away] = self._swap_in(plan, slot, rows[away])
            answer[valid] = rows

    def gather(self, slot: int, layer: int, out: Tensor) -> None:
        rows, away = self._find(slot, torch.arange(len(out)))
        out.view(torch.uint8)[away] = self.host[layer, rows[away]]
        out.view(torch.uint8)[~away] = self._tables.rows[layer, rows[~away]]

    def mirror(self, copies: Sequence[tuple[int, int]], number: int) -> None:
        size = self._shape.page_tokens
        for page, host in copies:
            self.host[:, host * size : (host + 1) * size] = self._tables.rows[:, page * size : (page + 1) * size]
        self._pool.counters[0] = number

    def follow(self, number: int) -> None:
        """A mirror has finished by the time it returns."""

    def close(self) -> None:
        """Nothing runs in the background."""

    def _find(self, slot: int, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Each position's row, and whether that is a row of the host."""
        size = self._shape.page_tokens
        pages = self._tables.pages[slot, positions // size]
        return torch.where(pages < 0, ~pages, pages) * size + positions % size, pages < 0

    def _swap_in(self, plan: int, slot: int, rows: Tensor) -> Tensor:
        tables, shape, layers = self._tables, self._shape, self._shape.plans[plan]
        tags, stamps, hints = tables.tags[plan, slot], tables.stamps[plan, slot], tables.hints[plan]
        tables.clocks[plan, slot] += 1
        places = _hinted(hints[rows])
        hit = tags[places] == rows
        stamps[places[hit]] = tables.clocks[plan, slot]

        missed = torch.unique(rows[~hit])
        victims = stamps.argsort(stable=True)[: len(missed)]
        tags[victims], stamps[victims] = missed, tables.clocks[plan, slot]
        hints[missed] = (2 * victims).to(torch.int16)
        first = shape.resident_rows + slot * shape.hot_rows
        tables.rows[layers.start : layers.stop, first + victims] = self.host[layers.start : layers.stop, missed]
        tables.totals[1:] += torch.tensor([len(rows) - len(missed), len(missed), len(missed) * len(layers)])
        return first + _hinted(hints[rows])


def _hinted(hints: Tensor) -> Tensor:
    return (hints.int() & 0xFFFF) // 2
