"""A group's layout as the tables that the kernels read: built once, kept on the GPU."""

from collections import defaultdict
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import numpy as np
import torch

from kvlift.layout import Layer
from kvlift.transfer.chunk import ChunkFormat, Segment
from kvlift.transfer.codec import CHANNELS, Array, Code
from kvlift.transfer.cuda import copying, packing
from kvlift.transfer.cuda.driver import Driver, Kernel

WIDEST_ACCESS = 16
RAW_TILE_UNITS = 512


class Kernels(NamedTuple):
    save: Kernel
    load: Kernel
    measure: Kernel | None


class _Variant(NamedTuple):
    """What a kernel is compiled for: a tile's rows and columns, a column's bytes, and the code if any."""

    rows: int
    columns: int
    unit: int
    code: Code | None

    def compile(self, driver: Driver) -> Kernels:
        if self.code is None:
            shape = {"TILE_ROWS": self.rows, "TILE_COLUMNS": self.columns, "UNIT": self.unit}
            save, load = (driver.kernel(copying.copy_tiles, 4, SAVE=way, **shape) for way in (True, False))
            return Kernels(save, load, None)
        exponent, mantissa = self.code.float
        shape = {"EXPONENT": exponent, "MANTISSA": mantissa, "ROWS": self.rows, "VECTOR": self.columns < CHANNELS}
        sources = packing.pack_tiles, packing.unpack_tiles, packing.measure_tiles
        return Kernels(*(driver.kernel(source, self.rows // 16, **shape) for source in sources))


@dataclass(frozen=True)
class Part:
    """The layers of a group that one kernel serves. Most groups are a single part."""

    kernels: Kernels
    tiles: torch.Tensor
    columns: torch.Tensor
    first_tile: list[int]
    """By layer, with the number of tiles at the end."""

    def band(self, layers: range) -> tuple[int, int, int]:
        """How many tiles these layers have, and the addresses of the two tables for a launch over them."""
        first, end = self.first_tile[layers.start], self.first_tile[layers.stop]
        return end - first, self.tiles.data_ptr() + 4 * copying.TILE_FIELDS.value * first, self.columns.data_ptr()


def build_parts(driver: Driver, layers: tuple[Layer, ...], format: ChunkFormat, packed: bool) -> list[Part]:
    members: dict[_Variant, list[int]] = defaultdict(list)
    for number, (layer, segment) in enumerate(zip(layers, format.segments, strict=True)):
        members[_variant(layer, segment, packed)].append(number)
    parts = []
    for variant, numbers in members.items():
        tiles, columns, first_column = [], [], 0
        counts = np.zeros(len(layers) + 1, int)
        for n in numbers:
            columns.append(_columns(layers[n], format.segments[n], variant.unit))
            tiles.append(_tiles(format, n, layers[n].rows, variant, first_column))
            first_column += len(columns[-1])
            counts[n + 1] = len(tiles[-1])
        tables = driver.upload(np.concatenate(tiles)), driver.upload(np.concatenate(columns))
        parts.append(Part(variant.compile(driver), *tables, counts.cumsum().tolist()))
    return parts


def _variant(layer: Layer, segment: Segment, packed: bool) -> _Variant:
    unit = WIDEST_ACCESS
    for address, width, *strides, column_stride in layer.planes:
        run = width * layer.itemsize if column_stride == layer.itemsize else layer.itemsize
        unit = gcd(unit, address, run, *strides)
    if packed and segment.code:
        values = 8 if unit >= 8 * layer.itemsize else 1
        return _Variant(segment.code.rows, CHANNELS // values, values * layer.itemsize, segment.code)
    rows = min(32, 1 << (segment.rows - 1).bit_length())
    return _Variant(rows, RAW_TILE_UNITS // rows, unit, None)


def _columns(layer: Layer, segment: Segment, unit: int) -> Array:
    step = unit // layer.itemsize
    head = np.arange(layer.heads)[:, None]
    table = np.empty((layer.heads, segment.width // step, copying.COLUMN_FIELDS.value), np.int64)
    first = 0
    for plane in layer.planes:
        own = table[:, first : (first := first + plane.width // step)]
        along = np.arange(0, plane.width, step) * plane.column_stride
        own[..., copying.ADDRESS.value] = plane.address + head * plane.head_stride + along
        own[..., copying.BLOCK_STRIDE.value] = plane.block_stride
        own[..., copying.ROW_STRIDE.value] = plane.row_stride
    row_bytes = segment.width * layer.itemsize
    table[..., copying.RAW_OFFSET.value] = head * segment.rows * row_bytes + np.arange(0, row_bytes, unit)
    return table.reshape(-1, table.shape[2])


def _tiles(format: ChunkFormat, layer: int, page_rows: int, variant: _Variant, first_column: int) -> Array:
    segment = format.segments[layer]
    columns = segment.channels * segment.itemsize // variant.unit
    across = -(-columns // variant.columns)
    number = np.arange(-(-segment.rows // variant.rows) * across)
    column = number % across * variant.columns
    table = np.empty((len(number), copying.TILE_FIELDS.value), np.int32)
    for field, value in (
        (copying.LAYER, layer),
        (copying.LEAST, segment.least(packed=variant.code is not None)),
        (copying.FIRST_COLUMN, first_column + column),
        (copying.COLUMNS, columns - column),
        (copying.FIRST_ROW, number // across * variant.rows),
        (copying.ROWS, segment.rows),
        (copying.PAGE_ROWS, page_rows),
        (copying.ROW_BYTES, segment.width * segment.itemsize),
        (copying.IN_LAYER, number),
        (copying.IN_CHUNK, format.first_tile[layer] + number),
    ):
        table[:, field.value] = value
    return table
