"""Triton kernels and their PyTorch references. Importing this defines `torch.ops.fusion.*`."""

from fusion_kernels.attention.dense import Attention
from fusion_kernels.attention.mask_ranges import MaskRanges
from fusion_kernels.attention.quantised import AttentionQuant
from fusion_kernels.attention.ragged import PagedAttention, PagedAttentionInto, VarlenAttention
from fusion_kernels.attention.write_kv_cache import WriteKVCache
from fusion_kernels.gate.copy_rows import CopyRows
from fusion_kernels.gate.gated_activation import GatedActivation
from fusion_kernels.linear.fused_linear import FusedLinear
from fusion_kernels.linear.quant_matmul import QuantMatmul
from fusion_kernels.linear_attention.gated_norm import GatedRmsNorm, MeanSquare
from fusion_kernels.linear_attention.lightning import LightningAttention, LightningStep
from fusion_kernels.linear_attention.recurrence import GatedRecurrence
from fusion_kernels.linear_attention.short_conv import ShortConv
from fusion_kernels.mla.decode import MlaDecode
from fusion_kernels.mla.head_linear import HeadLinear, HeadLinearInto
from fusion_kernels.mla.masked import MlaAttention
from fusion_kernels.mla.rope import MlaRope, MlaRopeCache, MlaWriteCache
from fusion_kernels.mla.sparse import MlaSparse
from fusion_kernels.mla.top_k import TopKPerRow
from fusion_kernels.moe.align import MoeAlign
from fusion_kernels.moe.experts import MoeExperts
from fusion_kernels.moe.four_bit_experts import FourBitExperts
from fusion_kernels.moe.route import MoeRoute
from fusion_kernels.moe.router_linear import RouterLinear
from fusion_kernels.moe.weighted_sum import MoeSum
from fusion_kernels.norm.add_rms_norm import AddRmsNorm, RmsNorm
from fusion_kernels.norm.hc_head import HcHead
from fusion_kernels.quant.ops import ActivationQuant, NormQuant, Quantize
from fusion_kernels.rope.in_place import RopeInPlace
from fusion_kernels.rope.qk_norm_rope import QKNormRope
from fusion_kernels.rope.rope_kv_cache import RopeKVCache
from fusion_kernels.runtime import call_sites
from fusion_kernels.runtime.op import set_pdl
from fusion_kernels.sampling.penalties import RepetitionPenalties
from fusion_kernels.sampling.sample import Sample

__all__ = ["set_pdl"]

call_sites.install(AddRmsNorm, GatedActivation, QKNormRope, RopeKVCache, FusedLinear)
call_sites.install(Attention, MaskRanges, PagedAttention, PagedAttentionInto, VarlenAttention)
call_sites.install(WriteKVCache, Quantize, NormQuant, ActivationQuant, AttentionQuant, QuantMatmul)
call_sites.install(MlaRope, MlaRopeCache, MlaWriteCache, HeadLinear, HeadLinearInto, TopKPerRow)
call_sites.install(MlaAttention, MlaDecode, MlaSparse)
call_sites.install(LightningAttention, LightningStep, GatedRmsNorm, MeanSquare)
call_sites.install(GatedRecurrence, ShortConv, CopyRows)
call_sites.install(RouterLinear, MoeRoute, MoeAlign, MoeSum, MoeExperts, FourBitExperts)
call_sites.install(RmsNorm, RopeInPlace, RepetitionPenalties, Sample, HcHead)
