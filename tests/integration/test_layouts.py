"""Any strided view is a layout, and what one layout saved, another loads."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kvlift
from kvlift import Group, LayoutError, PagedKV
from kvlift.transfer import selfcheck
from kvlift.transfer.cpu import CpuMover
from tests.support.kv import AXES, Bench, bits, gaussian

L, B, T, H, D = 2, 9, 16, 3, 32


def per_layer(*shape):
    return lambda new: [new(shape) for _ in range(L)]


def pairs(*shapes, view=lambda tensor: tensor):
    return lambda new: [tuple(view(new(shape)) for shape in shapes) for _ in range(L)]


def paged(tensor):
    return tensor.unflatten(0, (B, T))


# name: (the engine's tensors, their axes). The first twenty are LMCache 0.5.7's `EngineKVFormat`, in order.
FORMS = {
    "vllm cross-layer": (lambda new: new((B, L, 2, T, H, D)).unbind(1), "block kv token head dim"),
    "flash attention NHD": (per_layer(2, B, T, H, D), "kv block token head dim"),
    "flashinfer NHD": (per_layer(B, 2, T, H, D), "block kv token head dim"),
    "MLA": (per_layer(B, T, 576), "block token dim"),
    "sglang MHA": (pairs((B * T, H, D), (B * T, H, D), view=paged), "block token head dim"),
    "sglang MLA": (pairs((B * T, 1, 576), view=paged), "block token head dim"),
    "flash attention HND": (per_layer(2, B, H, T, D), "kv block head token dim"),
    "flashinfer HND": (per_layer(B, 2, H, T, D), "block kv head token dim"),
    "tensorrt-llm": (lambda new: new((B, L, 2, H, T, D)).unbind(1), "block kv head token dim"),
    "sglang MHA in blocks": (lambda new: list(zip(*new((2, L, B, T, H, D)), strict=True)), "block token head dim"),
    "kv inside HND": (per_layer(B, H, T, 2, D), "block head token kv dim"),
    "kv inside NHD": (per_layer(B, T, H, 2, D), "block token head kv dim"),
    "packed HND": (per_layer(B, H, T, 2 * D), "block head token dim"),
    "packed NHD": (per_layer(B, T, H, 2 * D), "block token head dim"),
    "indexer, values then scales": (pairs((B, T, 66)), "block opaque:indexer"),
    "rebellions": (pairs((2, B, H, 1, T, D), view=lambda t: t.squeeze(3)), "kv block head token dim"),
    "tuples": (pairs((B, T, H, D), (B, T, H, D)), "block token head dim"),
    "three planes": (pairs((B, T, 1, 64), (B, T, 1, 16), (B, T, 1, 32)), "block token head dim"),
    "sglang unified": (lambda new: new((2 * L, B, T, H, D)).unflatten(0, (2, L)).unbind(1), "kv block token head dim"),
    "rebellions, blocks first": (pairs((B, 2, H, 1, T, D), view=lambda t: t.squeeze(3)), "block kv head token dim"),
    "head slice": (lambda new: new((L, 2, B, T, 8, D))[..., 2:5, :], AXES),
    "padded rows": (lambda new: new((L, 2, B, T, H, D + 3))[..., 1 : D + 1], AXES),
    "heads before layers": (lambda new: new((B, H, L, T, 2 * D)).unbind(2), "block head token dim"),
    "heads before blocks": (per_layer(H, B, T, 2 * D), "head block token dim"),
    "transposed keys": (lambda new: [(new((B, H, D, T)).mT, new((B, H, T, D)))], "block head token dim"),
    "132-byte rows": (per_layer(B, T, 66), "block token dim"),
    "40 heads": (lambda new: [new((2, B, T, 40, 8))], AXES),
    "unequal K and V": (pairs((B, T, H, 48), (B, T, H, 32)), "block token head dim"),
    "a narrower draft layer": (lambda new: [new((2, B, T, H, D)), new((2, B, T, 1, 2 * D))], AXES),
    "blocks of 1": (per_layer(2, 129, 1, H, D), AXES),
    "blocks of 48": (per_layer(2, B, 48, H, D), AXES),
}


def round_trip(bench, layers, axes, pack, **options):
    """Copy one chunk between scattered blocks, and compare all memory with what torch's indexing gives."""
    group = Group(layers, axes, **options)
    tokens = -(-64 // group.block_size) * group.block_size
    pages = tokens // group.block_size
    order = torch.randperm(group._blocks, generator=torch.Generator().manual_seed(0))
    source, target = order[:pages], order[pages : 2 * pages]
    tensors = [bits(tensor) for layer in group._tensors for tensor in layer]
    axis = axes.split().index("block")

    def memory():
        return [torch.empty(0, dtype=t.dtype, device=t.device).set_(t.untyped_storage()).clone() for t in tensors]

    for tensor in tensors:
        tensor.movedim(axis, 0)[target] = tensor.movedim(axis, 0)[source]
    expected = memory()
    for tensor in tensors:
        tensor.movedim(axis, 0)[target] = 0
    assert not all(map(torch.equal, memory(), expected))
    bench.load(group, target.numpy(), tokens, bench.save(group, source.numpy(), tokens, pack))
    assert all(map(torch.equal, memory(), expected))


@pytest.mark.parametrize("pack", [False, True], ids=["raw", "packed"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_round_trips_and_leaves_its_neighbours_alone(device, form, pack):
    make, axes = FORMS[form]
    layers = make(partial(gaussian, device=device))
    mover = kvlift.transfer.mover_for(torch.empty(0, device=device).device, pin=True)
    try:
        round_trip(Bench(mover, 1 << 20), layers, axes, pack, block_size=T if "opaque" in axes else None)
    finally:
        mover.close()


@pytest.mark.parametrize("form", ["padded rows", "transposed keys", "132-byte rows", "unequal K and V", "blocks of 48"])
def test_the_kernels_read_awkward_forms(any_mover, form):
    mover, device = any_mover
    make, axes = FORMS[form]
    bench = Bench(mover, 1 << 20)
    for pack in (False, True):
        round_trip(bench, list(make(partial(gaussian, device=device)))[:1], axes, pack)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.float32, torch.float64])
def test_any_dtype_goes_raw(any_mover, dtype):
    mover, device = any_mover
    round_trip(Bench(mover, 1 << 20), [gaussian((B, T, 33), dtype, device)], "block token dim", pack=True)


@settings(max_examples=60)
@given(data=st.data(), pack=st.booleans(), dtype=st.sampled_from([torch.bfloat16, torch.uint8, torch.float32]))
def test_any_permuted_and_sliced_view_round_trips(data, pack, dtype):
    sizes = {
        "kv": 2,
        "block": 9,
        "token": 16,
        "head": data.draw(st.integers(1, 3)),
        "dim": data.draw(st.integers(1, 70)),
    }
    physical = data.draw(st.permutations([*sizes]))
    cuts = [
        slice(start := data.draw(st.integers(0, 1)), start + (step := data.draw(st.integers(1, 2))) * sizes[name], step)
        for name in physical
    ]
    view = gaussian([cut.stop for cut in cuts], dtype)[tuple(cuts)]
    logical = data.draw(st.permutations(physical))
    round_trip(Bench(CpuMover(), 1 << 20), [view.permute([*map(physical.index, logical)])], " ".join(logical), pack)


@pytest.mark.parametrize("packing", ["off", "on"])
def test_another_layout_reads_exactly_right_and_another_split_misses(device, packing):
    """Values are drawn by layer, head and token, so any confusion of those shows."""
    truth = gaussian((4, 2, 128, 4, D), device=device)  # layer, kv, token, head, dim
    tokens = range(128)

    def split(values, block=16):
        return values.unflatten(2, (-1, block)).contiguous(), AXES

    def packed_heads_first(values):
        return values.unflatten(2, (-1, 32)).permute(0, 2, 4, 3, 1, 5).flatten(4).contiguous(), "block head token dim"

    def read(expected, axes, shard=""):
        layers = torch.zeros_like(expected)
        with kvlift.Cache(PagedKV(layers, axes, shard=shard), "m", store=owner.store) as cache:
            loaded = cache.load(tokens, range(layers[0].shape[axes.split().index("block")])).result()
        assert torch.equal(layers, expected) if loaded.tokens else not layers.any()
        return loaded.by_tier

    with kvlift.Cache(PagedKV(*split(truth)), "m", host_size="8MB", packing=packing) as owner:
        owner.save(tokens, range(8)).result()
        assert read(*split(truth, block=1)) == read(*packed_heads_first(truth)) == {"host": 128}
        assert read(*split(truth[:, :, :, :2])) == read(*split(truth[2:])) == {}
        assert read(*split(truth.view(torch.float16))) == read(*split(truth), shard="tp1") == {}


def test_opaque_pages_hit_only_their_own_format():
    def kv(tensor, name):
        return PagedKV({"kv": Group([tensor], f"block opaque:{name}", block_size=64)})

    pages = gaussian((2, 64, 64))
    with kvlift.Cache(kv(pages, "a"), "m", host_size="8MB", packing="on") as owner:
        owner.save(range(64), [0]).result()
        assert owner.stats().raw_chunks == 0
        for other, tokens in ((kv(pages, "a"), 64), (kv(pages, "b"), 0), (kv(pages.mT, "a"), 0)):
            with kvlift.Cache(other, "m", store=owner.store) as cache:
                assert cache.lookup(range(64)) == tokens


WHOLE = torch.zeros(2, 4, 16, 2, 8)


@pytest.mark.parametrize(
    ("layers", "axes", "problem"),
    [
        ([WHOLE[:, :1].expand(2, 4, 16, 2, 8)], AXES, "strides overlap"),
        ([WHOLE.as_strided((4, 16, 8), (64, 8, 1))], "block token dim", "strides overlap"),
        ([WHOLE[:, :, 0]], "kv block head dim", "'token' is missing"),
        ([WHOLE], "block token head dim", "4 axes are named for a tensor with 5"),
        ([WHOLE], "kv page token head dim", "unknown axis 'page'"),
        ([WHOLE], "kv block token dim dim", "named twice"),
        ([WHOLE], "block kv token head dim", "its size is 4"),
        ([WHOLE[:, :0]], AXES, "empty"),
        ([WHOLE[0, ..., :4]], "block opaque:x", "no gaps"),
        ([WHOLE[0]], "block opaque:x", "pass block_size"),
        ([WHOLE, WHOLE], AXES, "overlaps layer 0"),
        ([WHOLE[0, :3], WHOLE[0, 1:]], "block token head dim", "overlaps layer 0"),
        ([WHOLE, WHOLE[:, :3].clone()], AXES, "has 3 blocks"),
        ([WHOLE, WHOLE[:, :, :8].clone()], AXES, "has 8 tokens a block"),
        ([(WHOLE[0], WHOLE[1, :, :, :1])], "block token head dim", "differ only in 'dim'"),
    ],
)
def test_a_layout_that_cannot_be_right_is_refused_with_its_shape_and_strides(layers, axes, problem):
    with pytest.raises(LayoutError, match=problem) as refusal:
        PagedKV(layers, axes)
    assert refusal.match(r"shape \(.*\), strides \(.*\)")


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: PagedKV([], AXES), "1 to 1024 layers"),
        (lambda: PagedKV(None, AXES), "one tensor a layer"),
        (lambda: Group([WHOLE], AXES, layer_ids=5), "layer_ids must be"),
        (lambda: Group([WHOLE], AXES, state=True), "must end in opaque"),
        (lambda: PagedKV([WHOLE]), "name each dimension"),
        (lambda: PagedKV([WHOLE.numpy()], AXES), "not a ndarray"),
        (lambda: PagedKV([WHOLE.to("meta")], AXES), "not on meta"),
        (lambda: PagedKV({"kv": [WHOLE]}), "kvlift.Group"),
        (lambda: Group([WHOLE], AXES, window=0), "window must be"),
        (lambda: kvlift.Cache([WHOLE], "m"), "kvlift.PagedKV"),
        (lambda: kvlift.Cache(PagedKV([torch.empty(1, 64, 1 << 18)], "block token dim"), "m"), "lower chunk_tokens"),
    ],
)
def test_other_mistakes_name_their_fix(make, problem):
    with pytest.raises(LayoutError, match=problem):
        make()


def test_the_start_up_check_stops_a_mover_that_gets_bytes_wrong(monkeypatch):
    group = Group([WHOLE], AXES)
    selfcheck.run(CpuMover(), group, 64, pack=False)
    scatter = kvlift.transfer.cpu._scatter
    monkeypatch.setattr(
        kvlift.transfer.cpu, "_scatter", lambda layer, blocks, values: scatter(layer, blocks + 1, values)
    )
    with pytest.raises(LayoutError, match="self-check failed"):
        kvlift.Cache(PagedKV({"kv": group}), "m", host_size="8MB")
    assert not WHOLE.any()
