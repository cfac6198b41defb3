"""The packed cache of DeepSeek-V3.2, for tests and benchmarks."""

import torch
from torch import Tensor

from fusion_kernels.attention.keys import PACKED_GROUP
from fusion_kernels.runtime.op import FP8


def packed(cache: Tensor, latent: int) -> Tensor:
    """Rows of a latent and a rotated key, as bytes: FP8 values, their scales, and the key."""
    groups = cache[..., :latent].float().unflatten(-1, (-1, PACKED_GROUP.value))
    scales = groups.abs().amax(-1, keepdim=True) / torch.finfo(FP8).max
    parts = (groups / scales).to(FP8).flatten(-2), scales[..., 0], cache[..., latent:].bfloat16()
    return torch.cat([part.contiguous().view(torch.uint8) for part in parts], -1)
