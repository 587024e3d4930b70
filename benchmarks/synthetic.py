"""KV with the features of large models' that make it hard to pack. Each takes a shape [kv, token, head, dim]."""

import torch


def outliers_and_sink(shape, device):
    values = torch.randn(shape, device=device)
    values[0, :, :, [3, shape[3] - 7]] *= 300
    values[:, 0] *= 0.01
    return values


def channel_scales(shape, device):
    return torch.randn(shape, device=device) * torch.exp(2 * torch.randn(shape[0], 1, *shape[2:], device=device))


def token_scales(factor):
    """Return a generator whose tokens differ in scale by up to this factor."""

    def values(shape, device):
        return torch.randn(shape, device=device) * factor ** torch.rand(shape[1], 1, 1, device=device)

    return values


def zeros(shape, device):
    return torch.randn(shape, device=device) * (torch.rand(shape, device=device) > 0.1)


def everything(shape, device):
    scale = 100 ** torch.randn((), device=device) * 100 ** torch.rand(shape[1], 1, 1, device=device)
    return outliers_and_sink(shape, device) * channel_scales((shape[0], 1, *shape[2:]), device) * scale


SYNTHETIC = {
    "Gaussian": lambda shape, device: torch.randn(shape, device=device),
    "2 key channels x300, a sink token": outliers_and_sink,
    "channel scales log-normal, sigma 2": channel_scales,
    "token scales varying 10x": token_scales(10),
    "token scales varying 1000x": token_scales(1000),
    "10% zeros": zeros,
    "outliers, with channel, token and layer scales": everything,
}
