import torch

from kvlift.sparse import SparseKV


def small(device, host_pages=64, resident_pages=8, **changes):
    arguments = {"layers": 2, "row_bytes": 48, "top_k": 4, "max_requests": 3, "max_tokens": 128, "page_tokens": 4}
    arguments |= changes
    page = arguments["layers"] * arguments["row_bytes"] * arguments["page_tokens"]
    return SparseKV(
        **{"device": device, "host_size": host_pages * page, "resident_size": resident_pages * page} | arguments
    )


def random_rows(kv, count, seed=0):
    """By layer and position."""
    layers, _, width = kv.rows.view(torch.uint8).shape
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(1, 256, (layers, count, width), dtype=torch.uint8, generator=generator)
    return rows.to(kv.rows.device).view(kv.rows.dtype)


def prefill(kv, request, rows):
    for part in rows.split(kv.max_append, dim=1):
        kv.begin({request: part.shape[1]})
        for layer, layer_rows in enumerate(part):
            kv.append(layer, layer_rows)


def read(kv, request, positions, layer=0):
    kv.begin({request: 0})
    found = kv.resolve(layer, torch.tensor([[*positions]], dtype=torch.int32, device=kv.rows.device))
    assert (found >= 0).all()
    return kv.rows[layer, found[0]]


def read_all(kv, request):
    """Through the hot buffer, a few rows at a time."""
    parts = [range(start, min(start + 4, request.length)) for start in range(0, request.length, 4)]
    return torch.stack([torch.cat([read(kv, request, part, layer) for part in parts]) for layer in range(len(kv.rows))])


def same(one, other):
    return torch.equal(one.view(torch.uint8), other.view(torch.uint8))
