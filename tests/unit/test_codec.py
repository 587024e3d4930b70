"""The codec itself: lossless on anything, dense on KV, and as docs/format.md describes it."""

import struct
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvlift
from benchmarks.synthetic import SYNTHETIC
from kvlift.transfer.codec import FLOATS, TILE_ROWS, TileCodec
from kvlift.transfer.cpu import CpuMover
from tests.support.kv import AXES, Bench, bits, gaussian
from tests.unit.test_movers import difficult

CODECS = st.builds(TileCodec, st.sampled_from(list(FLOATS.values())), st.sampled_from(TILE_ROWS))


def round_trip(codec, values):
    data, sizes = codec.encode(values)
    assert codec.min_tile_bytes <= sizes.min() <= sizes.max() <= codec.max_tile_bytes
    return codec.decode(data, (sizes.cumsum() - sizes.flat).reshape(sizes.shape), *values.shape[1:])


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_bit_pattern_survives_in_order_and_shuffled(dtype):
    codec = TileCodec(FLOATS[dtype], 64)
    patterns = np.arange(1 << 16).astype(f"u{codec.float_format.bits // 8}")
    values = np.stack([patterns, np.random.default_rng(0).permutation(patterns)]).reshape(2, 256, 256)
    assert np.array_equal(round_trip(codec, values), values)


@given(CODECS, st.integers(1, 70), st.integers(1, 140), st.integers(0, 2**16 - 1), st.integers(0, 2**16 - 1))
def test_any_shape_and_any_mix_of_fixed_and_random_bits_survives(codec, rows, channels, fixed, varying):
    noise = np.random.default_rng(fixed).integers(0, 1 << 16, (2, rows, channels))
    values = (fixed ^ noise & varying).astype(f"u{codec.float_format.bits // 8}")
    assert np.array_equal(round_trip(codec, values), values)


@given(CODECS, st.binary(max_size=64), st.integers(0, 9000), st.lists(st.integers(-10, 2**32), min_size=2, max_size=2))
def test_any_bytes_decode_to_something(codec, pattern, length, starts):
    data = np.resize(np.frombuffer(pattern + b"\xdb", np.uint8), length + 1)
    assert codec.decode(data, np.array([starts]), codec.tile_rows, 100).shape == (1, codec.tile_rows, 100)


def saved_stats(values, device):
    """Of a store that 512 tokens of `values[layer, kv, token, head, dim]` were saved to and restored from."""
    pool = torch.cat([values, torch.zeros_like(values)], 2).unflatten(2, (-1, 16)).to(device)
    with kvlift.Cache(kvlift.PagedKV(pool, AXES), "m", host_size="64MB", packing="on") as cache:
        cache.save(range(512), range(32)).result()
        assert cache.load(range(512), range(32, 64)).result().by_tier == {"host": 512}
        assert torch.equal(*bits(pool).chunk(2, 2))
        return cache.stats()


@pytest.mark.parametrize("kind", SYNTHETIC)
def test_difficult_kv_packs_from_the_first_chunk(device, kind):
    torch.manual_seed(0)
    stats = saved_stats(torch.stack([SYNTHETIC[kind]((2, 512, 8, 128), "cpu") for _ in range(4)]).bfloat16(), device)
    assert stats.raw_chunks == 0
    assert stats.kv_bytes / stats.stored_bytes >= 1.38


def test_random_bits_are_stored_raw_and_hardly_larger(device):
    stats = saved_stats(difficult((4, 2, 512, 8, 128), torch.bfloat16, 0, noise=1, zeros=0), device)
    assert stats.raw_chunks == stats.chunks == 8
    assert stats.stored_bytes <= 1.01 * stats.kv_bytes


def read_chunk(chunk):
    """A reader written from docs/format.md alone: each layer as {(head, row, column): value}."""
    magic, version, _codec, layers, size = struct.unpack_from("<4sHHII", chunk)
    assert (magic, version, size) == (b"KVLC", 1, len(chunk))
    for layer in range(layers):
        offset, heads, rows, width, item, tile_rows, dtype = struct.unpack_from("<IIIIHH20s", chunk, 64 + 40 * layer)
        segment = chunk[offset:]
        positions = list(product(range(heads), range(rows), range(width)))
        if not tile_rows:
            yield {
                index: int.from_bytes(segment[n * item : (n + 1) * item], "little") for n, index in enumerate(positions)
            }
            continue
        across = -(-heads * width // 64)
        starts = struct.unpack_from(f"<{across * -(-rows // tile_rows)}I", segment)
        tiles = [read_tile(segment[start:], tile_rows, *FLOATS[dtype.rstrip(b"\0").decode()]) for start in starts]
        channels = (head * width + column for head, _, column in positions)
        yield {
            index: tiles[index[1] // tile_rows * across + channel // 64][index[1] % tile_rows * 64 + channel % 64]
            for index, channel in zip(positions, channels, strict=True)
        }


def read_tile(tile, rows, e, m):
    position = 0

    def fields(count, width):
        nonlocal position
        size = -(-count * width // 8)
        number = int.from_bytes(tile[position : (position := position + size)], "little")
        return [number >> n * width & (1 << width) - 1 for n in range(count)]

    bases, shifts, codes = fields(64, 8), fields(rows, 4), fields(64 * rows, 2)
    rests, low = [0] * len(codes), 0
    for width in (8, 4, 2, 1):
        if (m + 1) & width:
            rests = [rest | part << low for rest, part in zip(rests, fields(len(codes), width), strict=True)]
            low += width
    symbols = fields(codes.count(0), 3)
    literals = fields(symbols.count(3), 8)
    values = []
    for n, (code, rest) in enumerate(zip(codes, rests, strict=True)):
        symbol = None if code else symbols.pop(0)
        drop = code or (8 if symbol == 1 else symbol)
        exponent = 0 if symbol == 2 else literals.pop(0) if symbol == 3 else bases[n % 64] + shifts[n // 64] - drop
        values.append(rest >> m << e + m | exponent % (1 << e) << m | rest % (1 << m))
    return values


@pytest.mark.parametrize("pack", [False, True])
def test_the_documented_format_is_enough_to_write_a_reader(pack):
    layers = [difficult((1, 2, 32, 63), getattr(torch, dtype), 0, noise=0.02, zeros=0.02) for dtype in FLOATS]
    layers.append(gaussian((1, 2, 32, 3), torch.int32))
    bench, group = Bench(CpuMover(), 1 << 16), kvlift.Group(layers, "block head token dim")
    (stored,) = bench.load(group, [0], 32, bench.save(group, [0], 32, pack))
    assert stored.packed == pack
    for layer, found in zip(layers, read_chunk(bench.arena[: stored.size].tobytes()), strict=True):
        assert list(found.values()) == bits(layer).numpy().view(f"u{layer.element_size()}").ravel().tolist()
