"""What models call by hand, spelled in PyTorch as our idioms read it.

A twin stands in for its function only while a layer is traced. It has that function's parameters,
with defaults for those that earlier releases lack. It returns `NotImplemented` for a call that it
does not cover. vLLM's `_C` ops need no twin.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_passes.vllm.known import unknown_signature

_in_place_norms: list[tuple[Tensor, Tensor]] = []


def _normed(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """In float32."""
    x, gain = x.float(), weight.float()
    x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)
    return x * (gain + offset if offset else gain)


def _add_into(x: Tensor, residual: Tensor) -> Tensor:
    _in_place_norms.append((x, residual))
    total = x.float() + residual.float()
    residual.copy_(total.to(residual.dtype))
    return total


def _norm(
    offset: float, input: Tensor, weight: Tensor, eps: float, out: Tensor | None, enable_pdl: Any
) -> Tensor:
    normed = _normed(input, weight, eps, offset).to(input.dtype)
    return normed if out is None else out.copy_(normed)


def _add_norm(
    offset: float, input: Tensor, residual: Tensor, weight: Tensor, eps: float, enable_pdl: Any
) -> None:
    input.copy_(_normed(_add_into(input, residual), weight, eps, offset).to(input.dtype))


def _offset_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    return _normed(x if residual is None else _add_into(x, residual), weight, eps, 1.0).to(x.dtype)


def _gated_norm(
    x: Tensor, z: Tensor, weight: Tensor, out: Tensor, eps: float, num_v_heads: int,
    head_v_dim: int, norm_before_gate: bool, activation: str, scale: Tensor | None,
) -> Any:  # fmt: skip
    activations: dict[str, Any] = {"silu": F.silu, "swish": F.silu, "sigmoid": torch.sigmoid}
    if scale is not None or not norm_before_gate or activation not in activations:
        return NotImplemented
    x, z = (each.unflatten(-1, (num_v_heads, head_v_dim)) for each in (x, z))
    gated = _normed(x, weight, eps, 0.0) * activations[activation](z.float())
    out.copy_(gated.to(out.dtype).flatten(-2))
    return None


def _norm_rope_gate(
    q_gate: Tensor, k: Tensor, q_weight: Tensor, k_weight: Tensor, cos_sin_cache: Tensor,
    positions: Tensor, eps: float, num_q_heads: int, num_kv_heads: int, head_dim: int,
    rotary_dim: int, mrope_section: Any = None, norm_beta: float = 0.0,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Each head of `q_gate` is a query and then its gate."""
    angles, half = cos_sin_cache[positions], rotary_dim // 2
    if positions.dim() == 2:  # The pairs take turns among the three rows of positions.
        pair = torch.arange(rotary_dim, device=k.device) % half
        chosen = angles[0]
        for row in (1, 2):
            is_its_turn = (pair % 3 == row) & (pair < 3 * mrope_section[row])
            chosen = torch.where(is_its_turn, angles[row], chosen)
        angles = chosen
    cos, sin = angles.unsqueeze(1).chunk(2, -1)

    def turned(x: Tensor, weight: Tensor) -> Tensor:
        x = _normed(x, weight, eps, norm_beta).to(x.dtype)
        a, b = x[..., :rotary_dim].chunk(2, -1)
        rotated = torch.cat((a * cos - b * sin, b * cos + a * sin), -1).to(x.dtype)
        return torch.cat((rotated, x[..., rotary_dim:]), -1).flatten(-2)

    q, gate = q_gate.unflatten(-1, (num_q_heads, 2 * head_dim)).chunk(2, -1)
    k = k.unflatten(-1, (num_kv_heads, head_dim))
    return turned(q, q_weight), turned(k, k_weight), gate.flatten(-2).contiguous()


def _sigmoid_gate(x: Tensor, gate: Tensor, scale: Tensor | None, key: Any) -> Any:
    if key is not None:
        return NotImplemented
    return (x.float() * torch.sigmoid(gate.float())).to(torch.result_type(x, gate)), None


def _router_product(hidden_states: Tensor, router_weight: Tensor, output_dtype: Any) -> Tensor:
    if output_dtype == hidden_states.dtype:
        return F.linear(hidden_states, router_weight)
    return torch.mm(hidden_states, router_weight.T, out_dtype=output_dtype)


def _both(fn0: Any, fn1: Any, event0: Any, event1: Any, aux_stream: Any) -> tuple[Any, Any]:
    return fn0(), fn1()


def _in_turn(
    default_fn: Any, aux_fns: Any, start_event: Any, done_events: Any, aux_streams: Any,
    enable: bool, default_first: bool,
) -> tuple[Any, list[Any]]:  # fmt: skip
    return default_fn(), [None if each is None else each() for each in aux_fns]


_QWEN = "vllm.models.qwen3_5"
TWINS: dict[str, Callable[..., Any]] = {
    "flashinfer.norm:rmsnorm": functools.partial(_norm, 0.0),
    "flashinfer.norm:gemma_rmsnorm": functools.partial(_norm, 1.0),
    "flashinfer.norm:fused_add_rmsnorm": functools.partial(_add_norm, 0.0),
    "flashinfer.norm:gemma_fused_add_rmsnorm": functools.partial(_add_norm, 1.0),
    f"{_QWEN}.nvidia.ops.fused_norm_quant:gemma_add_rms_norm": _offset_norm,
    f"{_QWEN}.common.fused_gdn_gated_norm:fused_gdn_gated_rms_norm": _gated_norm,
    "vllm.model_executor.layers.fused_qk_norm_rope:fused_qk_rmsnorm_rope_gate": _norm_rope_gate,
    "vllm.kernels.triton.fused_sigmoid_gate_mul:fused_sigmoid_gate_mul": _sigmoid_gate,
    "vllm.model_executor.kernels.linear.cute_dsl.ll_bf16:ll_bf16_gemm": _router_product,
    "vllm.utils.multi_stream_utils:maybe_execute_in_parallel": _both,
    "vllm.utils.multi_stream_utils:execute_in_parallel": _in_turn,
}


def _calling(twin: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(theirs).bind(*args, **kwargs)
        given.apply_defaults()
        result = twin(**given.arguments)
        return theirs(*args, **kwargs) if result is NotImplemented else result

    return call


def _fits(twin: Callable[..., Any], theirs: Callable[..., Any]) -> bool:
    parameters = inspect.signature(twin).parameters.values()
    known = [each.name for each in parameters if each.default is each.empty]
    later = [each.name for each in parameters if each.name not in known]
    return not unknown_signature(theirs, ", ".join(known), ", ".join(later))


@functools.lru_cache(maxsize=32)
def _importers(name: str, modules: int) -> list[dict[str, Any]]:
    """The hosts' globals that have `name`. `modules` counts those imported, for the cache."""
    hosts = "vllm.", "flashinfer"
    spaces = [vars(x) for home, x in list(sys.modules.items()) if x and home.startswith(hosts)]
    return [each for each in spaces if name in each]


@contextlib.contextmanager
def in_place() -> Iterator[list[tuple[Tensor, Tensor]]]:
    """Put in each twin whose function is as we know it, wherever that has been imported.

    Yields a list that gets the input and the residual of each norm that works in place.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(_in_place_norms.clear)
        for path, twin in TWINS.items():
            home, name = path.split(":")
            theirs = getattr(sys.modules.get(home), name, None)
            if theirs and _fits(twin, theirs):
                for space in [
                    x for x in _importers(name, len(sys.modules)) if x.get(name) is theirs
                ]:
                    space[name] = _calling(twin, theirs)
                    undo.callback(space.__setitem__, name, theirs)
        yield _in_place_norms
