"""The quantising kernels and the scaled matmul, against Inductor, vLLM's ops and PyTorch's."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusion_kernels
import fusion_passes
from fusion_kernels.cards.card import card_of
from fusion_kernels.linear.quant_config import gemv_config
from fusion_kernels.linear.quant_matmul import QuantMatmul
from fusion_kernels.quant.weight_format import dequantised
from fusion_kernels.runtime.launch import Plan
from fusion_kernels.runtime.op import FP8
from fusion_passes.testing.accuracy import relative_error
from fusion_passes.timing import copy_bandwidth
from tools import models
from tools.bench.jobs import Job, Measurements, row
from tools.bench.kernels import HIDDEN, INNER, LARGE, randn, time_calls

ops = torch.ops.fusion
TOKENS = (1, 8, 32, 64)
SCHEMES = {"FP8": (FP8, 0), "block FP8": (FP8, 128), "INT8": (torch.int8, 0)}
SCHEMES["FP8 per tensor"] = FP8, 0
_ROTATED_BYTES = 200e6  # Several times the size of L2.


def _quantised(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    groups = x.unflatten(1, (-1, group or x.shape[1]))
    scales = (groups.abs().amax(2, keepdim=True).float() / 448).clamp(min=1 / (448 * 512))
    return (groups * scales.reciprocal()).clamp(-448, 448).to(FP8).flatten(1), scales.squeeze(2)


def _norm_calls(group: int) -> dict[str, Callable[..., Any]]:
    from vllm import _custom_ops as vllm

    weight = randn(HIDDEN)

    def native(x: Tensor, residual: Tensor) -> Any:
        total = x + residual
        return *_quantised(F.rms_norm(total, (HIDDEN,), weight, 1e-6), group), total

    def theirs(x: Tensor, residual: Tensor) -> Any:
        if group:
            return vllm.rms_norm_per_block_quant(
                x, weight, 1e-6, FP8, [1, group], residual=residual
            )
        return vllm.rms_norm_dynamic_per_token_quant(x, weight, 1e-6, FP8, residual=residual)

    ours = partial(ops.norm_quant, weight=weight, group=group)
    return {"inductor": torch.compile(native, dynamic=False), "ours": ours, "vLLM": theirs}


def _gate_calls(group: int) -> dict[str, Callable[..., Any]]:
    from vllm import _custom_ops as vllm

    def native(x: Tensor) -> Any:
        return _quantised(F.silu(x[:, :INNER]) * x[:, INNER:], group)

    def theirs(x: Tensor) -> Any:
        if group:
            return vllm.silu_and_mul_per_block_quant(x, group, FP8)
        torch.ops._C.silu_and_mul(gated := x.new_empty(len(x), INNER), x)  # It has no fused op.
        return vllm.scaled_fp8_quant(gated, use_per_token_if_dynamic=True)

    ours = partial(ops.activation_quant, group=group)
    return {"inductor": torch.compile(native, dynamic=False), "ours": ours, "vLLM": theirs}


def producer(op: str, group: int) -> Measurements:
    fusion_kernels.set_pdl(False)
    calls = (_norm_calls if op == "norm_quant" else _gate_calls)(group)
    widths, size = ([HIDDEN] * 2, 7 * HIDDEN) if op == "norm_quant" else ([2 * INNER], 5 * INNER)
    sizes = (600, 4096, LARGE)
    for tokens in sizes:
        inputs = [randn(tokens, width) for width in widths]
        results = (call(*inputs) for call in calls.values())
        first, *others = (dequantised(each[0], each[1], torch.float32) for each in results)
        assert all(relative_error(other, first) < 0.02 for other in others)
    del first, others
    yield None

    case = f"{op}, {f'groups of {group}' if group else 'per token'}"
    for tokens in sizes:
        examples = [[randn(tokens, width) for width in widths] for _ in range(LARGE // tokens)]
        for name, call in calls.items():
            timing = time_calls(call, examples)
            yield row(f"{case}, {tokens} tokens", "GPU us", name, timing)
            if tokens == LARGE:
                yield row(case, "share of copy", name, size * tokens / copy_bandwidth() / timing.us)


def _weights(n: int, k: int, scheme: str, copies: int | None = None) -> list[list[Tensor]]:
    dtype, group = SCHEMES[scheme]
    weight, grid = (20 * randn(n, k)).to(dtype), (n // group, k // group) if group else (n, 1)
    scales = (1 + torch.rand((1, 1) if "tensor" in scheme else grid, device="cuda")) * 1e-3
    count = copies or min(max(int(_ROTATED_BYTES // (n * k)), 2), 64)
    return [[weight.clone(), scales.clone()] for _ in range(count)]


def _matmul_calls(tokens: int, k: int, scheme: str) -> dict[str, Callable[..., Tensor]]:
    from vllm import _custom_ops as vllm

    (dtype, group), out = SCHEMES[scheme], torch.bfloat16
    x, x_scales = ops.quantize(randn(tokens, k), dtype, group=group, column_major=bool(group))
    x_scales = x_scales.t() if group else x_scales[:1] if "tensor" in scheme else x_scales
    options = {"x_scales": x_scales, "out_dtype": out, "constant_weights": True}
    calls = {
        "CUTLASS": lambda w, s: vllm.cutlass_scaled_mm(x, w.t(), x_scales, s.t(), out),
        "ours": lambda w, s: ops.quant_matmul(x, [w], [s], [], **options)[0],
    }
    if dtype == FP8:
        calls["_scaled_mm"] = lambda w, s: torch._scaled_mm(
            x, w.t(), x_scales, s.t(), out_dtype=out, use_fast_accum=not group
        )
        try:
            calls["_scaled_mm"](*_weights(256, k, scheme, copies=1)[0])
        except (RuntimeError, ValueError):  # With blocks it takes only some token counts.
            del calls["_scaled_mm"]
    return calls


def matmul(name: str, scheme: str) -> Measurements:
    """The bare product, on input that is quantised already."""
    layers = {layer: sizes for layer, sizes in models.linears(name).items() if layer != "head"}
    for pdl in (False, True):
        fusion_kernels.set_pdl(pdl)
        for tokens, (n, k) in ((t, sizes) for t in TOKENS for sizes in layers.values()):
            (weight,) = _weights(n, k, scheme, copies=1)
            first, *others = (call(*weight) for call in _matmul_calls(tokens, k, scheme).values())
            assert all(relative_error(other, first.double()) < 0.02 for other in others)
    yield None

    for layer, (n, k) in layers.items():
        weights = _weights(n, k, scheme)
        for tokens in TOKENS:
            case, calls = (
                f"matmul {scheme}, {tokens} tokens, {name} {layer}",
                _matmul_calls(tokens, k, scheme),
            )
            for label, call in {**calls, "ours without PDL": calls["ours"]}.items():
                fusion_kernels.set_pdl("PDL" not in label)
                call(*weights[0])
                yield row(case, "GPU us", label, time_calls(call, weights))


def placement(name: str, scheme: str) -> Measurements:
    """A layer's four products at one token, with x quantised before them or inside them."""
    calls = []
    for layer, (n, k) in list(models.linears(name).items())[:4]:
        norm = {"norm": True, "norm_weight": randn(k), "x_residual": randn(1, k)}
        options: Any = {"quantize": True, "group": SCHEMES[scheme][1], "constant_weights": True}
        options |= {"qkv": norm, "gate_up": {**norm, "activation": "silu"}}.get(layer, {})
        weights = _weights(n, k, scheme, copies=4 if n * k > 2**23 else 16)
        calls.append([QuantMatmul.bind(randn(1, k), [w], [s], [], **options) for w, s in weights])

    def chain(inline: bool | None) -> Callable[..., Any]:
        plans = []
        for first, *_ in calls:
            plan = Plan([t for _, t in first.tensors()], card_of(first.x.device), pdl=True)
            config = None if inline is None else gemv_config(first.sizes, False, inline)
            plan.finish(first.launch(plan, config))
            plans.append(plan)
        return lambda *layer: [
            plan.replay([t for _, t in call.tensors()])
            for plan, call in zip(plans, layer, strict=True)
        ]

    kernels = {"in the producer": False, "in the prologue": True, "ours": None}
    chains = {label: chain(inline) for label, inline in kernels.items()}
    yield None
    layers: Any = list(zip(*calls, strict=False))
    for label, work in chains.items():
        yield row(f"placement {name}, {scheme}", "GPU us", label, time_calls(work, layers))


def weight_only(scheme: str) -> Measurements:
    """Qwen3-8B's MLP through `torch.compile`, spelled as torchao does."""

    def linear(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
        if weight.dtype == FP8:
            return x @ (weight.t().float() * scales.t()).to(x.dtype)
        return torch.mm(x, weight.t().to(x.dtype)) * scales.to(x.dtype).flatten()

    def mlp(x: Tensor, *w: Tensor) -> Tensor:
        return linear(F.silu(linear(x, *w[:2])) * linear(x, *w[2:4]), *w[4:])

    shapes = (INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)
    copies = zip(*(_weights(*sizes, scheme, copies=2) for sizes in shapes), strict=True)
    layers = [[tensor for pair in each for tensor in pair] for each in copies]
    # torchao turns on this tuning, under which Inductor makes one kernel of a product of one token.
    options: Any = {"coordinate_descent_tuning": True}
    torch._dynamo.config.recompile_limit = 16
    calls = {
        "inductor": torch.compile(mlp, dynamic=False),
        "inductor, tuned": torch.compile(mlp, dynamic=False, options=options),
        "ours": torch.compile(mlp, dynamic=False, backend=fusion_passes.backend()),
    }
    inputs = [randn(tokens, HIDDEN) for tokens in (1, 16, 64)]
    for x in inputs:
        exact = mlp(x, *layers[0]).double()
        assert all(relative_error(call(x, *layers[0]), exact) < 0.02 for call in calls.values())
    yield None
    for x in inputs:
        for label, call in calls.items():
            timing = time_calls(partial(call, x), layers)
            yield row(f"weight-only {scheme}, {len(x)} tokens", "GPU us", label, timing)


def _four_bit_calls(n: int, k: int, tokens: int) -> dict[str, Any]:
    """Each implementation of one layer, in groups of 128 with zero points, and its tensors."""
    from vllm import _custom_ops as vllm
    from vllm.model_executor.layers.quantization.utils import marlin_utils as marlin
    from vllm.scalar_type import scalar_types

    x, kind, none = randn(tokens, k), scalar_types.uint4, torch.empty(0, device="cuda").int()
    words = torch.randint(-(2**31), 2**31, (k // 8, n), dtype=torch.int32, device="cuda")
    zeros = torch.randint(6, 10, (k // 128, n), dtype=torch.int32, device="cuda")
    scales = (1 + randn(k // 128, n).abs()) / 256
    machete = vllm.machete_prepack_B(words.t().contiguous().t(), x.dtype, kind, x.dtype)
    for_machete = [machete, scales, -scales * zeros]
    # Releases up to 0.26 also take an order of the inputs, which is empty here.
    reorders = "perm" in inspect.signature(vllm.gptq_marlin_repack).parameters
    for_marlin = [
        vllm.gptq_marlin_repack(words, *[none] * reorders, k, n, 4),
        marlin.marlin_permute_scales(scales, k, n, 128),
        marlin.marlin_zero_points(zeros, k // 128, n, 4),
    ]
    lock = marlin.marlin_make_workspace_new(x.device)
    rest = [*[none] * (2 * reorders), lock, kind, n, k, *[True] * reorders]

    def ours(packing: str, shifts: str, w: Tensor, s: Tensor, z: Tensor) -> Tensor:
        options = {"packing": packing, shifts: [z.t()], "constant_weights": True}
        w = w.as_strided((n, k // 8), (k // 8, 1))
        return ops.quant_matmul(x, [w], [s.t()], [], weight_type="uint4", **options)[0]

    return {
        "Machete": (lambda w, s, z: vllm.machete_mm(x, w, kind, None, s, z, 128), for_machete),
        "Marlin": (lambda *stored: marlin.apply_gptq_marlin_linear(x, *stored, *rest), for_marlin),
        "ours, as Machete's": (partial(ours, "machete", "weight_offsets"), for_machete),
        "ours, as Marlin's": (partial(ours, "marlin", "weight_zeros"), for_marlin),
    }


def four_bits(name: str) -> Measurements:
    """A layer's four bare products, one after the other."""
    sizes = list(models.linears(name).values())[:4]
    layers = {tokens: [_four_bit_calls(n, k, tokens) for n, k in sizes] for tokens in TOKENS}
    for product in (each for layer in layers.values() for each in layer):
        first, *others = (call(*stored) for call, stored in product.values())
        assert all(relative_error(other, first.double()) < 0.02 for other in others)
    yield None

    count = min(int(_ROTATED_BYTES // sum(n * k // 2 for n, k in sizes)) + 2, 32)
    for tokens, layer in layers.items():
        for label in layer[0]:
            calls, stored = zip(*(product[label] for product in layer), strict=True)
            copies = [[[t.clone() for t in each] for each in stored] for _ in range(count)]
            timing = time_calls(partial(_in_turn, calls), copies)
            yield row(f"4-bit layer, {tokens} tokens, {name}", "GPU us", label, timing)


def _in_turn(calls: Any, *arguments: list[Tensor]) -> list[Tensor]:
    return [call(*each) for call, each in zip(calls, arguments, strict=True)]


def jobs() -> list[Job]:
    names = ("norm_quant", "activation_quant")
    found = [Job(producer, {"op": op, "group": group}, 6) for op in names for group in (0, 128)]
    found += [Job(weight_only, {"scheme": scheme}) for scheme in ("FP8", "INT8")]
    for name in models.HEADLINE:
        found += [Job(matmul, {"name": name, "scheme": scheme}) for scheme in SCHEMES]
        found.append(Job(placement, {"name": name, "scheme": "FP8"}))
        found.append(Job(four_bits, {"name": name}, 4))
    return found
