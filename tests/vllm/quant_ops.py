"""`python -m tests.vllm.quant_ops`: rewrite graphs of vLLM's quantisers and its CUTLASS product.

Tracing them needs no GPU. Each result is compared with a definition in PyTorch, and on a GPU that
definition is compared with vLLM's ops.
"""

import importlib.util
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from vllm import _custom_ops as ops
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import GroupShape
from vllm.platforms import current_platform

from fusion_kernels.quant.weight_format import dequantised
from fusion_kernels.runtime.op import FP8
from fusion_passes.pipeline import Pipeline
from fusion_passes.testing import RecordingBackend, assert_snapshot, snapshot
from fusion_passes.testing.accuracy import relative_error
from tests.harness import DEVICE, parameter, randn
from tests.kernels.quant_cases import quantised_weight, scalar

C, WIDTH, EPS = torch.ops._C, 256, 2**-20
STATIC, BOUND = scalar(0.02), scalar(2.0)
GAIN = parameter(torch.linspace(0.5, 1.5, WIDTH, device=DEVICE).bfloat16())


def native(group, static=None, bound=None, by_column=False):
    shape = GroupShape.PER_TENSOR if static else GroupShape(1, group or -1)
    layer = QuantFP8(static is not None, shape, None, by_column, False, False, compile_native=False)
    return lambda x: layer.forward_native(x, static, bound)


def int8(x, scales=None):
    scales = x.float().abs().amax(1, keepdim=True) / 127 if scales is None else scales
    return (x * scales.reciprocal()).round().clamp(-128, 127).to(torch.int8), scales


def new(x, groups=1, rows=None):
    """Room for steps and for column-major scales."""
    scales = torch.empty_strided((len(x), groups), (1, rows or len(x)), device=DEVICE)
    return x.new_empty(len(x), WIDTH, dtype=FP8), scales


def per_token_op(x):
    steps, scales = new(x)
    C.dynamic_per_token_scaled_fp8_quant(steps, x, scales, BOUND)
    return steps, scales


def static_op(x):
    C.static_scaled_fp8_quant(steps := new(x)[0], x, STATIC)
    return steps, STATIC


def group_op(x, aligned=False):
    steps, scales = new(x, 2, (len(x) + 3) // 4 * 4 if aligned else None)
    C.per_token_group_fp8_quant(x, steps, scales, 128, 1e-10, -448, 448, aligned, True, aligned)
    return steps, scales


def fused_static(x, residual):
    C.fused_add_rms_norm_static_fp8_quant(steps := new(x)[0], x, residual, GAIN, STATIC, EPS)
    return steps, STATIC, residual


def fused_per_token(x, residual):
    steps, scales = new(x)
    C.rms_norm_dynamic_per_token_quant(steps, x, GAIN, scales, EPS, None, residual)
    return steps, scales, residual


def fused_per_block(x, residual):
    steps, scales = new(x, 2)
    C.rms_norm_per_block_quant(steps, x, GAIN, scales, EPS, None, residual, 128, True)
    return steps, scales, residual


def gate_static(x):
    C.silu_and_mul_quant(steps := new(x)[0], x, STATIC)
    return steps, STATIC


def gate_per_block(x):
    steps, scales = new(x, 2)
    C.silu_and_mul_per_block_quant(steps, x, scales, 128, None, True)
    return steps, scales


def unfused(quantise, dtype=torch.bfloat16):
    """The norm's quantiser and the gate's."""

    def norm(x, residual):
        total = x.float() + residual
        normed = F.rms_norm(total, (WIDTH,), GAIN.float(), EPS).to(dtype)
        return *quantise(normed), total.to(x.dtype)

    return norm, lambda x: quantise((F.silu(x[:, :WIDTH].float()) * x[:, WIDTH:]).to(dtype))


def cutlass(steps, x_scales, weight, scales):
    out = torch.empty(len(steps), len(weight), dtype=torch.bfloat16, device=DEVICE)
    C.cutlass_scaled_mm(out, steps, weight.t(), x_scales, scales.t(), None)
    return out


def plain(steps, x_scales, weight, scales):
    x_scales = x_scales.reshape(-1, x_scales.shape[-1])
    x, weight = (
        dequantised(*pair, torch.float32) for pair in ((steps, x_scales), (weight, scales))
    )
    return x @ weight.T


def mlp(norm, gate, product, layers):
    def function(x, residual):
        steps, scales, total = norm(x, -residual)  # A new tensor, which ops write to.
        return product(*gate(product(steps, scales, *layers[0])), *layers[1]), total

    return function


def sources():
    """Each one's quantisers, the same in PyTorch, and the weights' dtype and scales."""
    token, static, block = native(0), native(0, STATIC), native(128, by_column=True)
    bounded, channels, blocks = native(0, bound=BOUND), (FP8, (1, 0)), (FP8, (128, 128))
    yield "online FP8", unfused(token), token, (FP8, (0, 0))
    yield "bounded", unfused(bounded), bounded, channels
    # Before this quantiser, torch 2.11 would drop a rounding to bfloat16 that 2.14 keeps.
    yield "static", unfused(static, torch.float32), None, (FP8, (0, 0))
    yield "blocks", unfused(block), block, blocks
    yield "per-token op", unfused(per_token_op), bounded, channels
    yield "static op", unfused(static_op), static, channels
    yield "group op", unfused(group_op), block, blocks
    yield "fused per token", (fused_per_token, unfused(token)[1]), token, channels
    yield "fused static", (fused_static, gate_static), static, (FP8, (0, 0))
    yield "fused blocks", (fused_per_block, gate_per_block), block, blocks
    for scale in (None, STATIC):
        ours = unfused(lambda x, scale=scale: ops.scaled_int8_quant(x, scale)[:2])
        name = "INT8" if scale is None else "static INT8"
        yield name, ours, lambda x, scale=scale: int8(x, scale), (torch.int8, (1, 0))


def rewrite(function, passes, *inputs):
    torch.compiler.reset()
    for tensor in inputs:
        torch._dynamo.mark_dynamic(tensor, 0)
    backend = RecordingBackend(passes)
    return torch.compile(function, backend=backend, fullgraph=True)(*inputs), backend


def vllm_means_the_same(theirs, definitions, layer):
    x, residual = randn(5, 2 * WIDTH), randn(5, WIDTH)
    inputs = (x[:, :WIDTH], residual), (x,)
    for op, definition, arguments in zip(theirs, definitions, inputs, strict=True):
        results = [f(*(each.clone() for each in arguments))[:2] for f in (op, definition)]
        # Its kernels round to bfloat16 more than once, which moves values across ties.
        values = [dequantised(q, s.reshape(-1, s.shape[-1]), torch.float64) for q, s in results]
        assert relative_error(*values) < 0.025
        torch.testing.assert_close(results[0][1], results[1][1], rtol=2**-6, atol=0)
        products = cutlass(*results[0], *layer), plain(*results[0], *layer).double()
        assert relative_error(*products) < 0.005


def each_source():
    x, residual, text = randn(5, WIDTH), randn(5, WIDTH), ""
    for name, quantisers, definition, stored in sources():
        layers = [
            [*map(parameter, quantised_weight(n, WIDTH, *stored))] for n in (2 * WIDTH, WIDTH)
        ]
        function = mlp(*quantisers, cutlass, layers)
        definitions = unfused(definition) if definition else quantisers
        # A gate in the epilogue sees the products before they are rounded. A float32 one stays out.
        product = plain if definition else lambda *operands: plain(*operands).bfloat16()
        truth = mlp(*definitions, product, layers)
        results, backend = rewrite(function, ["all"], x, residual)
        counts = {"add_rms_norm": 1, "gated_activation": 1, "norm_quant": 1, "activation_quant": 1}
        assert backend.report.counts == {**counts, "quant_matmul": 2}, (name, str(backend.report))
        assert "_C" not in backend.after[0].code, name
        expected, total = truth(x, residual)
        unquantised, _ = mlp(*unfused(lambda x: (x, scalar(1.0))), product, layers)(x, residual)
        # A value near a tie may go either way, but the result must be the quantised function's.
        errors = [relative_error(each, expected.double()) for each in (results[0], unquantised)]
        assert errors[0] < 0.4 * errors[1] and torch.equal(results[1], total), (name, errors)
        if DEVICE == "cuda":
            vllm_means_the_same(quantisers, definitions, layers[0])
        text += f"# {name}\n{snapshot(backend.after[0].graph)}"
    assert_snapshot(Path(__file__).with_name("snapshots") / "quantised.txt", text)


def the_layouts_that_libraries_read():
    for aligned in (False, True):
        _, gate = unfused(lambda x, aligned=aligned: group_op(x, aligned))
        (steps, scales), backend = rewrite(
            lambda x, gate=gate: (lambda q, s: (q, s * 1))(*gate(x)), ["all"], x := randn(5, 512)
        )
        assert backend.report.counts["activation_quant"] == 1, str(backend.report)
        (scaled,) = backend.calls(torch.ops.aten.mul.Tensor) or [None]
        assert scaled is None or scaled.args[0].meta["val"].stride(0) == 1
        expected = torch.ops.fusion.activation_quant(x, group=128, power_of_two=aligned)
        assert torch.equal(steps.float(), expected[0].float()) and torch.equal(scales, expected[1])


def zero_points_are_reported():
    weight, scales = quantised_weight(16, WIDTH, torch.int8)
    sums = weight.sum(1, dtype=torch.int32)[None]

    def function(x):
        steps, x_scales, zeros = ops.scaled_int8_quant(x, symmetric=False)
        return ops.cutlass_scaled_mm_azp(steps, weight.t(), x_scales, scales, x.dtype, sums, zeros)

    backend = RecordingBackend()
    try:
        torch.compile(function, backend=backend)(randn(5, WIDTH))
    except NotImplementedError:  # Having been left alone, the ops need a GPU.
        assert DEVICE == "cpu"
    assert {reason for _, reason in backend.reasons} == {
        "the quantiser has a zero point",
        "the activations have zero points",
    }


def products_that_we_do_not_read_are_reported():
    """They are traced, not run. Inductor's matcher would skip those with microscaling dtypes."""
    importlib.import_module("vllm.model_executor.kernels.linear")
    x, one, theirs = randn(4, WIDTH), scalar(1.0), torch.ops.vllm
    steps, weight = x.to(FP8), randn(WIDTH, 64).to(FP8)
    powers = torch.empty(128, 8, dtype=torch.float8_e8m0fnu, device=DEVICE)
    nibbles = steps.view(torch.uint8), weight.view(torch.uint8)
    words = torch.zeros(WIDTH, 8, dtype=torch.int32, device=DEVICE)
    calls = [
        ("mm_mxfp8", (steps, weight, powers, powers, x.dtype), "are in MXFP8"),
        ("bmm_fp8", (steps[None], weight[None], one, one, x.dtype, "auto"), "is FlashInfer's"),
        ("flashinfer_mm_fp4", (*nibbles, powers, powers, one, x.dtype, False, "auto"), "4 bits"),
    ]
    if hasattr(theirs, "triton_w4a16_gemm"):  # Not an op in 0.26.
        calls.append(("triton_w4a16_gemm", (x, words, randn(2, 64), None, 128), "Triton kernel"))
    for name, arguments, why in calls:
        op, pipeline = getattr(theirs, name).default, Pipeline(force=True, strict=True)
        pipeline(make_fx(op, tracing_mode="fake")(*arguments).graph)
        (skip,) = pipeline.take_new_reports().skipped
        assert skip.pass_name == "quant_matmul" and why in skip.reason, (name, skip)


if __name__ == "__main__":
    current_platform.import_kernels()
    torch.manual_seed(0)
    with (
        torch.no_grad(),
        torch._inductor.config.patch(enable_auto_functionalized_v2=False),
        set_current_vllm_config(VllmConfig()),
    ):
        each_source()
        the_layouts_that_libraries_read()
        zero_points_are_reported()
        if importlib.util.find_spec("flashinfer"):  # Without it vLLM does not define these ops.
            products_that_we_do_not_read_are_reported()
    print("all agree")
