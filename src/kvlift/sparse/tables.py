"""All that a step reads and writes on the device. It is allocated once, so a CUDA graph may hold its addresses."""

from collections.abc import Mapping
from functools import partial
from itertools import accumulate

import numpy as np
import torch

from kvlift.sparse.pages import RequestPages
from kvlift.sparse.shape import Shape
from kvlift.transfer.codec import Array

NOTHING = -1
"""A padded position, the row that it resolves to, and the tag of an empty hot row."""


class Tables:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape = shape
        zeros = partial(torch.zeros, dtype=torch.int32, device=device)
        requests, plans = shape.max_requests, len(shape.leaders)
        self.rows = zeros(shape.layers, shape.device_rows, shape.row_bytes, dtype=torch.uint8)

        # What the host tells the device is one array, so that one scatter brings it up to date.
        self.max_pages = shape.pages_for(shape.max_tokens)
        sizes = requests, requests, shape.resident_rows, requests * self.max_pages
        self.words = zeros(sum(sizes))
        slots, lengths, targets, pages = torch.split(self.words, list(sizes))
        self.slots, self.lengths = slots, lengths
        """Of each entry of the batch. A padded entry has no rows."""
        self.targets = targets.fill_(NOTHING)
        """The row that each of the step's new rows goes to."""
        self.pages = pages.view(requests, self.max_pages)
        """A resident page, or the complement of a host page."""
        _, _, self._first_page, _ = accumulate(sizes)
        self._appended = 0

        self.tags = zeros(plans, requests, shape.hot_rows).fill_(NOTHING)
        """The host row that each hot row is a copy of."""
        self.stamps = zeros(plans, requests, shape.hot_rows)
        self.clocks = zeros(plans, requests)
        """A request's clock counts its resolves. A hot row's stamp is the last of them that used it."""
        self.hints = zeros(plans, shape.host_rows + shape.host_rows % 2, dtype=torch.int16)
        """Twice the hot row that each host row was last given. Only the tag proves it, so none is ever cleared."""
        self.found = zeros(requests * shape.hot_rows)
        self.totals = zeros(4, dtype=torch.int64)
        """Resident hits, hot hits, misses, and the rows fetched for those over all layers."""

    def empty_hot_buffer(self, slot: int) -> None:
        self.tags[:, slot].fill_(NOTHING)
        self.stamps[:, slot].zero_()
        self.clocks[:, slot].zero_()

    def edits(self, step: Mapping[RequestPages, int], changes: Mapping[tuple[int, int], int]) -> Array:
        """The indices into `words`, and under them the values, for a step whose requests have been extended."""
        size, requests = self.shape.page_tokens, self.shape.max_requests
        batch = np.zeros((2, requests), np.int32)
        batch[:, : len(step)] = [tenant.slot for tenant in step], [tenant.length for tenant in step]
        targets: list[int] = []
        for tenant, rows in step.items():
            start, end = tenant.length - rows, tenant.length
            for number in range(start // size, self.shape.pages_for(end) if rows else 0):
                shift = (tenant.resident[number] - number) * size
                targets += range(max(start, number * size) + shift, min(end, (number + 1) * size) + shift)
        stale, self._appended = self._appended - len(targets), len(targets)
        values = [*batch.ravel().tolist(), *targets, *[NOTHING] * stale]
        changed = [self._first_page + slot * self.max_pages + number for slot, number in changes]
        return np.array([[*range(len(values)), *changed], [*values, *changes.values()]], np.int32)
