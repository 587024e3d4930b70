"""All that a step reads and writes on the device. It is allocated once, so a CUDA graph may hold its addresses.

The tables take 2 bytes of GPU memory for each host row of a layer with an index.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch

from kvlift.sparse.pages import RequestPages
from kvlift.sparse.shape import SparseShape
from kvlift.transfer.codec import Array

NOTHING = -1
"""A padded position, the row that it resolves to, and the tag of an empty hot row."""


class DeviceTables:
    """The device's rows, and the tables that find them.

    An *entry* is a request's position in the step's batch, and its *slot* is the number that it keeps while it is open.
    """

    def __init__(self, shape: SparseShape, device: torch.device) -> None:
        self.shape = shape
        zeros = partial(torch.zeros, dtype=torch.int32, device=device)
        max_requests = shape.max_requests
        num_index_groups = len(shape.index_layers)
        self.rows = zeros(shape.layers, shape.device_rows, shape.row_bytes, dtype=torch.uint8)

        self.max_pages = shape.pages_for(shape.max_tokens)
        sizes = [max_requests, max_requests, shape.resident_rows, max_requests * self.max_pages]
        self.step_inputs = zeros(sum(sizes))
        """All that the host tells the device, as one array, so that one scatter brings it up to date."""
        slots, lengths, append_targets, page_table = torch.split(self.step_inputs, sizes)
        self.slots = slots
        """Each entry's slot."""
        self.lengths = lengths
        """Each entry's number of rows. A padded entry has none."""
        self.append_targets = append_targets.fill_(NOTHING)
        """The device row that each of the step's new rows goes to."""
        self.page_table = page_table.view(max_requests, self.max_pages)
        """By slot and page index: a resident page's id, or the complement of a host page's."""
        self._page_table_start = sum(sizes[:-1])
        self._num_targets = 0

        # Each index group has its own account of the hot buffers, which are LRU caches of host rows.
        self.tags = zeros(num_index_groups, max_requests, shape.hot_rows).fill_(NOTHING)
        """The host row that each hot row is a copy of."""
        self.stamps = zeros(num_index_groups, max_requests, shape.hot_rows)
        """What its request's clock showed when each hot row was last used."""
        self.clocks = zeros(num_index_groups, max_requests)
        """A request's clock counts its resolves."""
        self.hints = zeros(num_index_groups, shape.host_rows + shape.host_rows % 2, dtype=torch.int16)
        """Twice the hot row that each host row was last given. Only the tag proves it, so none is ever cleared."""

        self.resolved = zeros(max_requests * shape.hot_rows)
        """The latest resolve's answer: a device row for each position."""
        self.totals = zeros(4, dtype=torch.int64)
        """Resident hits, hot hits, misses, and the rows fetched for those over all layers."""

    def clear_hot_buffer(self, slot: int) -> None:
        self.tags[:, slot].fill_(NOTHING)
        self.stamps[:, slot].zero_()
        self.clocks[:, slot].zero_()

    def edits_for(self, step: Mapping[RequestPages, int], table_changes: Mapping[tuple[int, int], int]) -> Array:
        """Return two rows, of indices into `step_inputs` and of their new values. The step must have its pages."""
        padding = [0] * (self.shape.max_requests - len(step))
        slots = [request.slot for request in step]
        lengths = [request.length for request in step]
        targets = self._append_targets(step)
        stale_targets = [NOTHING] * (self._num_targets - len(targets))
        self._num_targets = len(targets)

        # These lie end to end from the start of the array.
        values = [*slots, *padding, *lengths, *padding, *targets, *stale_targets]
        indices = list(range(len(values)))
        indices += [self._page_table_start + slot * self.max_pages + page_index for slot, page_index in table_changes]
        values += table_changes.values()
        return np.array([indices, values], np.int32)

    def _append_targets(self, step: Mapping[RequestPages, int]) -> list[int]:
        page_tokens = self.shape.page_tokens
        targets: list[int] = []
        for request, num_rows in step.items():
            if not num_rows:
                continue
            first_new = request.length - num_rows
            for page_index in range(first_new // page_tokens, self.shape.pages_for(request.length)):
                start = max(first_new, page_index * page_tokens)
                stop = min(request.length, (page_index + 1) * page_tokens)
                position_to_row = (request.resident_pages[page_index] - page_index) * page_tokens
                targets += range(start + position_to_row, stop + position_to_row)
        return targets
