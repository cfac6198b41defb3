"""The takeover of all that lies between a delta net's projections.

vLLM cuts its graphs at the mixer's op, and leaves small kernels on both sides of the cut: copies of
the gates, a fill with zeros and the gated norm. Our forward hands that op the two projections as
they are. A decode is then three launches of ours, which overlap with their neighbours.
"""

import copy
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from vllm.utils.torch_utils import _encode_layer_name

from fusion_kernels.linear_attention.gated_norm import GatedRmsNorm
from fusion_passes.vllm.known import known_name, sample, unknown_signature
from fusion_passes.vllm.rules.any_layout import in_any_layout
from fusion_passes.vllm.takeovers.delta_net import CUDA_FORWARD, DeltaNetCore, DeltaNetDecodes
from fusion_passes.vllm.takeovers.takeover import Place, Stage, Undo, replace

_PACKED = "_forward_core_rocm"
"""With `use_aiter`, vLLM's op hands this method the packed projections. Only ROCm does so."""
_STAYS = "so a fill and the copies around its op stay with Inductor"


def packed_forward(layer: Any, hidden_states: Tensor) -> Tensor:
    qkvz, ba = layer.in_proj_qkvz(hidden_states)[0], layer.in_proj_ba(hidden_states)[0]
    if torch.compiler.is_compiling():  # Outside a graph, a mark is a copy.
        qkvz, ba = in_any_layout(qkvz), in_any_layout(ba)
    out = hidden_states.new_empty(hidden_states.shape[0], layer.value_dim // layer.tp_size)
    torch.ops.vllm.qwen_gdn_attention_core(
        qkvz, ba, hidden_states.new_empty(0), out,
        layer_name=_encode_layer_name(layer.prefix), use_aiter=True,
    )  # fmt: skip
    return layer.out_proj(out)[0]


def _unpacked(layer: Any, qkvz: Tensor, ba: Tensor) -> tuple[Any, ...]:
    """The core's three inputs, the gate, and the norm's other arguments."""
    values, norm = layer.value_dim // layer.tp_size, layer.norm
    gate = qkvz[:, -values:].unflatten(1, (-1, layer.head_v_dim))
    activation = "silu" if norm.activation == "swish" else norm.activation
    return qkvz[:, :-values], *layer.split_ba(ba), gate, norm.weight, norm.eps, activation


class _Packed:
    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def __call__(self, qkvz: Tensor, ba: Tensor, z_out: Tensor, core_attn_out: Tensor) -> None:
        mixed, b, a, gate, weight, eps, activation = _unpacked(self.layer, qkvz, ba)
        core, out = self.layer._forward_core, core_attn_out.view(gate.shape)
        requests = core.requests() if isinstance(core, DeltaNetCore) else None
        is_filled = requests is not None and requests.tokens == len(out)
        rows = torch.empty_like(out) if is_filled else torch.zeros_like(out)
        if requests is None and b.shape[1] % 16:  # vLLM has warmed its kernel up for these strides.
            b, a = b.contiguous(), a.contiguous()
        core(mixed_qkv=mixed, b=b, a=a, core_attn_out=rows)
        GatedRmsNorm.run_into([out], rows, gate, weight, activation, eps)


class DeltaNetLayer(DeltaNetDecodes):
    stage = Stage.LOADED
    is_counted = False

    def serves(self, layer: Any) -> bool:
        """Later releases have no such kernels around the op, and another `forward_cuda`."""
        return super().serves(layer) and not unknown_signature(
            type(layer).forward_cuda, "self, hidden_states"
        )

    def unsupported(self, place: Place) -> str | None:
        layer = place.layer
        if layer.gqa_interleaved_layout:
            return f"the delta net's projections are interleaved, {_STAYS}"
        is_known = (
            known_name(layer._forward_method) == CUDA_FORWARD
            and known_name(type(layer.norm)) == "RMSNormGated"
            and not unknown_signature(
                getattr(type(layer), _PACKED), "self, qkvz, ba, z_out, core_attn_out"
            )
        )
        if not (is_known and _agrees(layer)):
            return f"the delta net's forward is not the one that we know, {_STAYS}"
        return None

    def install(self, place: Place) -> Undo:
        undo_core = replace(layer := place.layer, _PACKED, _Packed(layer))
        undo_forward = replace(layer, "_forward_method", MethodType(packed_forward, layer))
        return lambda: (undo_forward(), undo_core())


class _StandIn(TorchFunctionMode):
    """For vLLM's op. It notes the inputs, and gives `result`."""

    def __init__(self, result: Tensor) -> None:
        super().__init__()
        self.result, self.inputs = result, list[Tensor]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.ops.vllm.qwen_gdn_attention_core:
            return func(*args, **kwargs or {})
        *self.inputs, out = args
        out.copy_(self.result)
        return None


def _agrees(layer: Any) -> bool:
    """Whether vLLM's forward does what ours does. It runs on the CPU, between made-up layers."""
    widths = [each.output_size_per_partition for each in (layer.in_proj_qkvz, layer.in_proj_ba)]
    rows = sample(3, sum(widths), device=torch.device("cpu"))
    (qkvz, ba), twin, norm = rows[:2].split(widths, 1), copy.copy(layer), copy.copy(layer.norm)
    vars(norm)["weight"] = rows[2, : layer.head_v_dim]
    vars(twin).update(
        in_proj_qkvz=lambda _: (qkvz, None), in_proj_ba=lambda _: (ba, None),
        out_proj=lambda x: (x, None), norm=norm,
    )  # fmt: skip
    *inputs, gate, weight, eps, activation = _unpacked(twin, qkvz, ba)
    vars(twin)["norm"], result = norm.forward_native, gate.flip(0, 1) * eps**0.5
    with _StandIn(result) as op:
        theirs = type(layer).forward_cuda(twin, rows[:2])
    ours = GatedRmsNorm.bind(result, gate, weight, activation, eps).reference().flatten(1)
    pairs = zip([*inputs, ours], [*op.inputs, theirs], strict=True)
    return all(x.shape == y.shape and torch.allclose(x, y, 1e-4, 1e-5) for x, y in pairs)
