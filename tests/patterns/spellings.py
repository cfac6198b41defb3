"""The idioms as models write them."""

import torch


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def unit(x, eps=1e-6):
    x = wide(x)
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


def norm(x, weight, eps=1e-6):
    return weight * unit(x, eps).to(x.dtype)


def rope(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat((-b, a), -1) * sin


def rope_by_pairs(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def rope_interleaved(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def rope_interleaved_by_pairs(x, cos, sin):
    a, b = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack((a * cos - b * sin, sin * a + cos * b), -1).flatten(-2)


def as_complex(x):
    return torch.view_as_complex(wide(x).unflatten(-1, (-1, 2)))


def rope_complex(x, turns):
    return torch.view_as_real(as_complex(x) * turns).flatten(-2).to(x.dtype)
