"""The swapper for a model on the CPU, and the plainest statement of what the kernels do."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kvlift.sparse.host import HostPool
from kvlift.sparse.tables import NOTHING, DeviceTables
from kvlift.transfer.codec import Array


class CpuSwapper:
    """A `RowSwapper` that has done all its work by the time a call returns."""

    def __init__(self, tables: DeviceTables, pool: HostPool) -> None:
        self._tables = tables
        self._pool = pool
        self._shape = tables.shape
        self.host = pool.memory[pool.rows_offset :].view(self._shape.layers, -1, self._shape.row_bytes)

    def apply_edits(self, edits: Array) -> None:
        indices, values = edits
        self._tables.step_inputs.numpy()[indices] = values

    def append(self, layer: int, rows: Tensor) -> None:
        targets = self._tables.append_targets[: len(rows)]
        has_target = targets != NOTHING
        self._tables.rows[layer, targets[has_target]] = rows.view(torch.uint8)[has_target]

    def resolve(self, index_group: int, positions: Tensor) -> None:
        tables = self._tables
        resolved = tables.resolved[: positions.numel()].view(len(positions), -1)
        resolved.fill_(NOTHING)
        slots = tables.slots.tolist()
        lengths = tables.lengths.tolist()
        for entry, entry_positions in enumerate(positions.flatten(1)):
            is_valid = (entry_positions >= 0) & (entry_positions < lengths[entry])
            rows, is_on_host = self._locate(slots[entry], entry_positions[is_valid])
            tables.totals[0] += len(rows) - is_on_host.sum()
            if lengths[entry]:
                rows[is_on_host] = self._swap_in(index_group, slots[entry], rows[is_on_host])
            resolved[entry][is_valid] = rows

    def gather(self, slot: int, layer: int, out: Tensor) -> None:
        rows, is_on_host = self._locate(slot, torch.arange(len(out)))
        out.view(torch.uint8)[is_on_host] = self.host[layer, rows[is_on_host]]
        out.view(torch.uint8)[~is_on_host] = self._tables.rows[layer, rows[~is_on_host]]

    def mirror(self, copies: Sequence[tuple[int, int]], number: int) -> None:
        for resident_page, host_page in copies:
            self.host[:, self._rows_of(host_page)] = self._tables.rows[:, self._rows_of(resident_page)]
        self._pool.counters[0] = number

    def order_after_mirror(self, number: int) -> None:
        """No mirror is ever unfinished here."""

    def close(self) -> None:
        """Nothing runs in the background."""

    def _rows_of(self, page: int) -> slice:
        return slice(page * self._shape.page_tokens, (page + 1) * self._shape.page_tokens)

    def _locate(self, slot: int, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return each position's row, and whether that is a row of the host rather than a resident one."""
        page_tokens = self._shape.page_tokens
        table_entries = self._tables.page_table[slot, positions // page_tokens]
        is_on_host = table_entries < 0
        pages = torch.where(is_on_host, ~table_entries, table_entries)
        return pages * page_tokens + positions % page_tokens, is_on_host

    def _swap_in(self, index_group: int, slot: int, host_rows: Tensor) -> Tensor:
        """Bring these host rows into the request's hot buffer, and return their rows on the device."""
        tables = self._tables
        tags = tables.tags[index_group, slot]
        stamps = tables.stamps[index_group, slot]
        hints = tables.hints[index_group]
        tables.clocks[index_group, slot] += 1
        now = tables.clocks[index_group, slot]

        hinted_rows = _hot_rows(hints[host_rows])
        is_hit = tags[hinted_rows] == host_rows
        stamps[hinted_rows[is_hit]] = now

        missed = torch.unique(host_rows[~is_hit])
        victims = stamps.argsort(stable=True)[: len(missed)]
        tags[victims] = missed
        stamps[victims] = now
        hints[missed] = (2 * victims).to(torch.int16)

        layers = self._shape.index_groups[index_group]
        buffer_start = self._shape.resident_rows + slot * self._shape.hot_rows
        tables.rows[layers.start : layers.stop, buffer_start + victims] = self.host[layers.start : layers.stop, missed]
        num_misses = len(missed)
        tables.totals[1:] += torch.tensor([len(host_rows) - num_misses, num_misses, num_misses * len(layers)])
        return buffer_start + _hot_rows(hints[host_rows])


def _hot_rows(hints: Tensor) -> Tensor:
    """Return the hot rows that these hints name. Hints are unsigned, though torch keeps them as int16."""
    return (hints.int() & 0xFFFF) // 2
