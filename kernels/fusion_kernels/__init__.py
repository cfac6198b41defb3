"""Triton kernels and their PyTorch references. Importing this defines `torch.ops.fusion.*`."""

from fusion_kernels import add_rms_norm, gated_activation  # noqa: F401
from fusion_kernels.linear import fused_linear  # noqa: F401
from fusion_kernels.op import set_pdl
from fusion_kernels.rope import qk_norm_rope, rope_kv_cache  # noqa: F401

__all__ = ["set_pdl"]
