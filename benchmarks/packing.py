"""How much less RAM a trained model's KV takes when packed, and what an ideal code would make of fp8 e4m3.

python benchmarks/packing.py REAL_KV ...

The ratios count headers and the rest of each chunk's last page. They are the same on a CPU and a GPU. fp8 is cast as
vLLM does with its default scale of 1.
"""

import argparse
from pathlib import Path

import torch

import kvlift
from kvlift.transfer.codec import FLOATS

CHUNK_TOKENS = 64
PARAMETER_BITS = 4
"""What the ideal code is charged for each number that it knows about a channel in a chunk."""


def cast(kv, dtype):
    limit = torch.finfo(dtype).max
    return kv.float().clamp(-limit, limit).to(dtype)


def packing_ratio(chunks):
    """Save `chunks[layer, kv, head, block, token, dim]` to a cache, and return the cache's packing ratio."""
    num_chunks = chunks.shape[3]
    kv = kvlift.PagedKV(chunks, "kv head block token dim")
    with kvlift.Cache(kv, "benchmark", host_size=2 * chunks.nbytes, packing="on") as cache:
        cache.save(range(CHUNK_TOKENS * num_chunks), range(num_chunks)).result()
        stats = cache.stats()
    return stats.kv_bytes / stats.stored_bytes


def ideal_bits(values, predictions):
    """The mean bits of e4m3 `values[..., token, dim]`, if they lie around `predictions` in a bell with wide tails."""
    half_units = 2 ** (values.abs().clamp(min=2**-6).log2().floor() - 4)
    # Zero has two bit patterns, which share its interval.
    sign_bits = (values == 0).float()
    errors = (values - predictions).abs()
    spread = errors.square().mean(-2, keepdim=True).sqrt() + 2**-11

    def chance(scale):
        return torch.special.ndtr((half_units - errors) / scale) - torch.special.ndtr((-half_units - errors) / scale)

    chances = 0.97 * chance(0.96 * spread) + 0.03 * chance(2 * spread)
    return (sign_bits - torch.log2(chances + 1e-9)).mean().item()


def ideal_ratios(chunks):
    """Return the ratios of codes that know each channel's scale, then its mean too, then also the token before."""
    values = chunks.float()
    means = values.mean(-2, keepdim=True)
    centered = values - means
    before = torch.cat([torch.zeros_like(means), centered[..., :-1, :]], -2)
    slopes = (centered * before).sum(-2, keepdim=True) / (before.square().sum(-2, keepdim=True) + 1e-12)
    predictions = {"scale": 0, "mean": means, "token before": means + slopes * before}
    return {
        name: 8 / (ideal_bits(values, prediction) + num_parameters * PARAMETER_BITS / CHUNK_TOKENS)
        for num_parameters, (name, prediction) in enumerate(predictions.items(), 1)
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real_kv", type=Path, nargs="+", help="from real_kv.py")
    for path in parser.parse_args().real_kv:
        real = torch.load(path)
        num_tokens = real["kv"].shape[3] // CHUNK_TOKENS * CHUNK_TOKENS
        chunks = real["kv"][:, :, :, :num_tokens].unflatten(3, (-1, CHUNK_TOKENS))
        print(f"{real['model']}, {num_tokens} tokens")
        for dtype in FLOATS:
            print(f"  {dtype:32} {packing_ratio(cast(chunks, getattr(torch, dtype))):.3f}", flush=True)
        # Every fourth chunk is plenty.
        for name, ratio in ideal_ratios(cast(chunks[:, :, :, ::4], torch.float8_e4m3fn)).items():
            print(f"  {'ideal e4m3, given ' + name:32} {ratio:.3f}", flush=True)


if __name__ == "__main__":
    main()
