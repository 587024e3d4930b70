"""The codec itself: lossless on anything, dense on KV, and as docs/format.md describes it."""

import struct
from itertools import islice, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import kvlift
from benchmarks.synthetic import SYNTHETIC
from kvlift.transfer.codec import FLOATS, TILE_ROWS, TileCodec
from kvlift.transfer.cpu import CpuMover
from kvlift.transfer.fp8_codec import Fp8Codec
from tests.support.kv import AXES, Bench, bits, gaussian
from tests.unit.test_movers import difficult, fp8_of_every_kind, pack_as_formerly

TILE_CODECS = st.builds(TileCodec, st.sampled_from(list(FLOATS.values())), st.sampled_from(TILE_ROWS))
CODECS = TILE_CODECS | st.just(Fp8Codec())


def round_trip(codec, values):
    data, sizes = codec.encode(values)
    assert codec.min_tile_bytes <= sizes.min()
    assert codec.min_bytes(*values.shape[1:]) <= sizes.sum(1).min()
    assert sizes.sum(1).max() <= codec.max_bytes(*values.shape[1:])
    return codec.decode(data, (sizes.cumsum() - sizes.flat).reshape(sizes.shape), *values.shape[1:])


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_bit_pattern_survives_in_order_and_shuffled(dtype):
    codec = TileCodec(FLOATS[dtype], 64)
    patterns = np.arange(1 << 16).astype(f"u{codec.float_format.bits // 8}")
    values = np.stack([patterns, np.random.default_rng(0).permutation(patterns)]).reshape(2, 256, 256)
    assert np.array_equal(round_trip(codec, values), values)


@pytest.mark.parametrize("background", [0x00, 0x80, 0x0B, 0x38, 0xD1, 0x7F, 0xFF])
def test_every_fp8_pattern_survives_at_every_split_without_being_stored_raw(background):
    # Each channel is constant but for one pattern, and for a last row of another that sets its split.
    values = np.full((32, 64, 256), background, np.uint8)
    values[:, 20] = np.arange(256)
    values[:, -1] = np.arange(7, 256, 8)[:, None]
    assert np.array_equal(round_trip(Fp8Codec(), values), values)
    assert Fp8Codec().encode(values)[1].min() < 64 * 128


@given(CODECS, st.integers(1, 70), st.integers(1, 140), st.integers(0, 2**16 - 1), st.integers(0, 2**16 - 1))
def test_any_shape_and_any_mix_of_fixed_and_random_bits_survives(codec, rows, channels, fixed, varying):
    noise = np.random.default_rng(fixed).integers(0, 1 << 16, (2, rows, channels))
    itemsize = codec.float_format.bits // 8 if isinstance(codec, TileCodec) else 1
    values = (fixed ^ noise & varying).astype(f"u{itemsize}")
    assert np.array_equal(round_trip(codec, values), values)


@given(CODECS, st.binary(max_size=64), st.integers(0, 9000), st.lists(st.integers(-10, 2**32), min_size=2, max_size=2))
def test_any_bytes_decode_to_something(codec, pattern, length, starts):
    data = np.resize(np.frombuffer(pattern + b"\xdb", np.uint8), length + 1)
    shape = (codec.tile_rows, codec.tile_channels + 36)
    assert codec.decode(data, np.array([starts]), *shape).shape == (1, *shape)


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


@pytest.mark.parametrize(("mean_scale", "least_ratio"), [(0, 1.16), (2, 1.28)])
def test_fp8_gains_from_the_means_of_its_channels(device, mean_scale, least_ratio):
    means = mean_scale * gaussian((4, 2, 1, 8, 128), torch.float32, seed=1)
    values = means + gaussian((4, 2, 512, 8, 128), torch.float32)
    stats = saved_stats(values.to(torch.float8_e4m3fn), device)
    assert stats.kv_bytes / stats.stored_bytes >= least_ratio


def test_random_bits_are_stored_raw_and_hardly_larger(device):
    stats = saved_stats(difficult((4, 2, 512, 8, 128), torch.bfloat16, 0, noise=1, zeros=0), device)
    assert stats.raw_chunks == stats.chunks == 8
    assert stats.stored_bytes <= 1.01 * stats.kv_bytes


UNITS = [2 ** max(0, value % 128 // 8 - 1) for value in range(256)]
"""For each e4m3 bit pattern, what the last bit of its mantissa is worth, in 512ths."""
MAGNITUDES = [sum(UNITS[:value]) for value in range(128)]
INTEGERS = MAGNITUDES + [-magnitude - unit for magnitude, unit in zip(MAGNITUDES, UNITS, strict=False)]


def read_chunk(chunk):
    """A reader written from docs/format.md alone: each layer as {(head, row, column): value}."""
    magic, version, codec, layers, size = struct.unpack_from("<4sHHII", chunk)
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
        dtype = dtype.rstrip(b"\0").decode()
        has_fp8_tiles = codec == 2 and dtype == "float8_e4m3fn"
        side = 128 if has_fp8_tiles else 64
        across = -(-heads * width // side)
        starts = struct.unpack_from(f"<{across * -(-rows // tile_rows)}I", segment)
        if has_fp8_tiles:
            tiles = [read_fp8_tile(segment[start:], min(64, rows - n // across * 64)) for n, start in enumerate(starts)]
        else:
            tiles = [read_tile(segment[start:], tile_rows, *FLOATS[dtype]) for start in starts]
        channels = (head * width + column for head, _, column in positions)
        yield {
            index: tiles[index[1] // tile_rows * across + channel // side][index[1] % tile_rows * side + channel % side]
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


def read_fp8_tile(tile, rows):
    lengths = tile[:32]
    values = [*tile[96:224]] + [0] * 128 * (rows - 1)
    words = struct.unpack_from(f"<{sum(lengths) // 4 + 1}I", tile, 224)
    all_bits = "".join(f"{word:032b}" for word in words)
    for strip in np.flatnonzero([*lengths]).tolist():
        stream = iter(all_bits[8 * sum(lengths[:strip]) :])
        predictions = [INTEGERS[value] for value in values[4 * strip : 4 * strip + 4]]
        for row, n in product(range(1, rows), range(4)):
            channel = 4 * strip + n
            if lengths[strip] == 4 * (rows - 1):
                value = int("".join(islice(stream, 8)), 2)
            else:
                value = read_fp8_value(stream, predictions[n], split=tile[32 + channel // 2] >> channel % 2 * 4 & 15)
            values[128 * row + channel] = value
            predictions[n] += (INTEGERS[value] - predictions[n]) // 4
    return values


def read_fp8_value(stream, prediction, split):
    prefix = next(stream) + next(stream)
    while "1" not in prefix:
        prefix += next(stream)
    distance = {"11": 0, "10": 1}.get(prefix, len(prefix))
    is_negative = next(stream) == "1"
    known = (prediction + 2**split // 2 >> split) + (~distance if is_negative else distance)
    if distance == 13:
        known = -is_negative
        split = 18
    while split and -8 <= known < 8:
        known = 2 * known + int(next(stream))
        split -= 1
    return next(value for value, integer in enumerate(INTEGERS) if integer <= known << split < integer + UNITS[value])


@pytest.mark.parametrize("codec", [0, 1, 2])
def test_the_documented_format_is_enough_to_write_a_reader(codec, monkeypatch):
    layers = [difficult((1, 2, 80, 63), getattr(torch, dtype), 0, noise=0.02, zeros=0.02) for dtype in FLOATS]
    layers.append(gaussian((1, 2, 80, 3), torch.int32))
    layers.append(fp8_of_every_kind(80, 2 * 96).view(1, 80, 2, 96).transpose(1, 2))
    if codec == 1:
        pack_as_formerly(monkeypatch)
    bench, group = Bench(CpuMover(), 1 << 17), kvlift.Group(layers, "block head token dim")
    (stored,) = bench.load(group, [0], 80, bench.save(group, [0], 80, pack=codec > 0))
    assert bench.arena[6] == codec
    for layer, found in zip(layers, read_chunk(bench.arena[: stored.size].tobytes()), strict=True):
        assert list(found.values()) == bits(layer).numpy().view(f"u{layer.element_size()}").ravel().tolist()
