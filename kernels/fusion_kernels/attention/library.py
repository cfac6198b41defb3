"""PyTorch's kernels for a plain prefill, called directly.

`scaled_dot_product_attention` and its `can_use_*` tests obey process-wide switches. These make the
choice that it makes by default, from the card and the layouts alone.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fusion_kernels.cards.card import Card

Kernel = Callable[..., Tensor]

_OLDEST_CUDNN = 91501


def kernel_for(card: Card, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Kernel | None:
    """q is [batch, queries, heads, head_dim], and k and v have heads before keys."""
    if not card.has_flash_attention or q.dtype == torch.float32 or k.shape != v.shape:
        return None
    queries, keys, head_dim = q.shape[1], k.shape[2], q.shape[3]
    if head_dim % 8 or head_dim > 256 or not (q.numel() and keys):
        return None
    if causal and queries != keys:  # FlashAttention's mask counts from the last key.
        return None
    for x in (q, k, v):
        if x.data_ptr() % 16 or any(step % 8 for step in x.stride()[:3]) or x.stride(3) != 1:
            return None
    fits = head_dim <= card.widest_cudnn_head and keys > 1
    return cudnn if fits and (torch.backends.cudnn.version() or 0) >= _OLDEST_CUDNN else flash


def cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None) -> Tensor:
    out, *_ = torch._scaled_dot_product_cudnn_attention(
        q.transpose(1, 2), k, v, None, False, is_causal=causal, scale=scale
    )
    return out.transpose(1, 2).contiguous()


def flash(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None) -> Tensor:
    out, *_ = torch._scaled_dot_product_flash_attention(
        q.transpose(1, 2), k, v, is_causal=causal, scale=scale
    )
    return out.transpose(1, 2).contiguous()
