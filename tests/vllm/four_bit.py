"""`python -m tests.vllm.four_bit`: rewrite graphs of vLLM's layers on Machete and Marlin.

Marlin's layers are packed by vLLM's own Python code. Without a GPU, stand-ins take the place of the
CUDA ops: they know a packing by inverting that code, or for Machete `machete_words`.
"""

import inspect
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from vllm import _custom_ops as ops
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.config.utils import Range
from vllm.model_executor.layers.quantization.utils import marlin_utils as marlin
from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4 as fp4
from vllm.model_executor.layers.quantization.utils import marlin_utils_test as reference
from vllm.platforms import current_platform
from vllm.scalar_type import ScalarType, scalar_types

from fusion_kernels.cards.card import HOPPER
from fusion_kernels.runtime.op import FP8
from fusion_passes.testing import RecordingBackend
from fusion_passes.testing.accuracy import assert_accurate
from fusion_passes.vllm.inductor_pass import VllmPass
from fusion_patterns.idioms.quant.packing_check import disagreement
from tests.harness import DEVICE, parameter, randn
from tests.kernels.four_bit_cases import E2M1, machete_words, marlin_words, words

BF16, FP16, WIDTH = torch.bfloat16, torch.float16, 128
MARLIN_REORDERS = "g_idx" in inspect.signature(marlin.apply_gptq_marlin_linear).parameters
fault = SimpleNamespace(how=None, calls=0)
"""What the stand-ins do to their results, and how often they have run."""


def nibbles(packed):
    return (packed[..., None] >> torch.arange(0, 32, 4, device=packed.device) & 15).flatten(-2)


def unpacked(packed, pack, *shape):
    """Learn where `pack` puts each value, by packing the digits of the values' indices."""
    index = torch.arange(shape[0] * shape[1]).view(shape)
    digits = [nibbles(pack(index >> shift & 15)).flatten() << shift for shift in range(0, 20, 4)]
    values = torch.empty(index.numel(), dtype=torch.int32)
    return values.index_put_((sum(digits).long(),), nibbles(packed).flatten().int()).view(shape)


def unpermuted(stored, permute):
    index = permute(torch.arange(stored.numel()).view(stored.shape)).flatten()
    return stored.flatten()[index.argsort()].view(stored.shape)


def marlin_weights(values):
    return reference.marlin_weights(values, *values.shape, 4, reference.get_weight_perm(4))


def finished(x, weight, bias=0):
    fault.calls += 1
    out = (x.double() @ weight + bias).to(x.dtype)
    return fault.how(out) if fault.how else out


def machete_mm(x, packed, code, out_type, scales, offsets, *others):
    k, n = x.shape[1], packed.shape[1]
    values = unpacked(packed, machete_words, n, k).t() - ScalarType.from_id(code).bias
    weight = values.view(len(scales), -1, n) * scales.double()[:, None]
    return finished(x, (weight if offsets is None else weight + offsets[:, None]).view(k, n))


def marlin_gemm(*arguments):
    names = [each.name for each in torch.ops._C.marlin_gemm.default._schema.arguments]
    given = {name.removesuffix("_or_none"): x for name, x in zip(names, arguments, strict=True)}
    given = {k: None if torch.is_tensor(v) and not v.numel() else v for k, v in given.items()}
    x, scales, n, k = (given[name] for name in ("a", "b_scales", "size_n", "size_k"))
    kind, groups = ScalarType.from_id(given["b_type_id"]), len(scales)
    values = unpacked(given["b_q_weight"], marlin_weights, k, n).view(groups, -1, n)
    values = E2M1[values] if kind.is_floating_point() else values - kind.bias
    if given["b_zeros"] is not None:
        zeros = unpacked(
            given["b_zeros"], lambda z: marlin.marlin_zero_points(z, *z.shape, 4), groups, n
        )
        values = values - zeros[:, None]
    if scales.itemsize == 1:
        if scales.dtype == FP8:
            scales = (scales.view(torch.uint8).short() << 7).view(FP16).double()
            unit = fp4.nvfp4_marlin_process_global_scale(torch.ones(1), x.dtype).double() * 128
            scales = scales * given["global_scale"] / unit
        scales = scales.double().view(-1, 4)[:, [0, 2, 1, 3]].view(groups, n)
    scales = unpermuted(scales, lambda s: marlin.marlin_permute_scales(s, k, n, k // groups))
    bias = 0 if given["b_bias"] is None else unpermuted(given["b_bias"], marlin.marlin_permute_bias)
    x = x if given.get("perm") is None else x[:, given["perm"]]
    return finished(x, (values * scales.double()[:, None]).view(k, n), bias)


def stand_in():
    library = torch.library.Library("_C", "IMPL")
    library.impl("machete_mm", machete_mm, "CPU")
    library.impl("marlin_gemm", marlin_gemm, "CPU")
    if hasattr(
        torch.ops.vllm, "marlin_gemm"
    ) and not torch._C._dispatch_has_kernel_for_dispatch_key("vllm::marlin_gemm", "CPU"):
        library.impl("vllm::marlin_gemm", marlin._marlin_gemm, "CPU")
    ops.gptq_marlin_repack = lambda b_q_weight, **_: marlin_weights(nibbles(b_q_weight.t()).t())
    ops.machete_prepack_B = lambda w, *_: machete_words(nibbles(w.t())).view(w.shape)
    marlin.num_compute_units = lambda *_: 1
    marlin.should_use_atomic_add_reduce = fp4.should_use_atomic_add_reduce = lambda **_: False
    return library


# Each of these gives a layer as a function of x, its weight as [K, N] in float64, and its bias.


def on_machete(n, k, dtype, group=64, has_zeros=True):
    values, groups = torch.randint(16, (k, n), device=DEVICE), k // (group or k)
    scales, bias = (randn(groups, n, dtype=dtype).abs() + 1) / 64, parameter(randn(n, dtype=dtype))
    kind = scalar_types.uint4 if has_zeros else scalar_types.uint4b8
    offsets = -scales * torch.randint_like(scales, 6, 10) * has_zeros
    packed = ops.machete_prepack_B(words(values.t().cpu()).to(DEVICE).t(), dtype, kind, dtype)
    weight = (values - kind.bias).view(groups, -1, n) * scales.double()[:, None] + offsets[:, None]
    packed, scales, offsets = map(parameter, (packed, scales, offsets))

    def apply(x):
        stored = scales, offsets if has_zeros else None, group or -1
        return ops.machete_mm(x, packed, kind, None, *stored).add_(bias)

    return apply, weight.view(k, n), bias


def on_marlin(n, k, dtype, group=32, has_zeros=False, reorders=False, **options):
    padded_n, padded_k = marlin.marlin_padded_nk(n, k, group)
    dense, none = randn(padded_k, padded_n, dtype=dtype) / 12, torch.empty(0, device=DEVICE).int()
    kind, zeros, order = scalar_types.uint4 if has_zeros else scalar_types.uint4b8, none, [none] * 2
    if has_zeros:
        weight, packed, scales, zeros = reference.awq_marlin_quantize(dense, kind, group)
    elif MARLIN_REORDERS:
        weight, packed, scales, *order, _ = reference.marlin_quantize(dense, kind, group, reorders)
    else:
        weight, packed, scales = reference.marlin_quantize(dense, kind, group)[:3]
    bias = randn(padded_n, dtype=dtype)
    arguments = {"weight": packed, "weight_scale": scales, "weight_zp": zeros}
    arguments |= {"bias": marlin.marlin_permute_bias(bias)}
    arguments["workspace"] = marlin.marlin_make_workspace_new(dense.device)
    if MARLIN_REORDERS:
        arguments |= {"g_idx": order[0], "g_idx_sort_indices": order[1]}
        options.setdefault("is_k_full", True)
    arguments = {name: parameter(each) for name, each in arguments.items()} | {"wtype": kind}
    arguments |= {"output_size_per_partition": n, "input_size_per_partition": k, **options}
    return (
        lambda x: marlin.apply_gptq_marlin_linear(x, **arguments),
        weight[:k, :n].double(),
        bias[:n],
    )


def on_marlin_fp4(n, k, dtype, group=16):
    packed = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=DEVICE)
    layer, bias = torch.nn.Module(), randn(n, dtype=dtype)
    scales = torch.rand(n, k // group, device=DEVICE) * 6 + 1
    if group == 16:
        scales, factor = scales.to(FP8), torch.tensor([0.01], device=DEVICE)
        layer.weight_global_scale, exact = parameter(factor), scales.double() * factor
    else:
        scales = (scales / 2).to(torch.uint8) + 120
        exact = 2 ** (scales.double() - 127)
    layer.weight, layer.weight_scale, layer.bias = map(parameter, (packed, scales, bias))
    layer.output_size_per_partition, layer.input_size_per_partition = n, k
    layer.params_dtype = dtype
    fp4.prepare_fp4_layer_for_marlin(layer)
    workspace = marlin.marlin_make_workspace_new(packed.device)
    factor = getattr(layer, "weight_global_scale", None)
    weight = E2M1.to(DEVICE)[nibbles(packed.view(torch.int32))] * exact.repeat_interleave(group, 1)

    def apply(x):
        stored = layer.weight, layer.weight_scale, factor, workspace
        return fp4.apply_fp4_marlin_linear(x, *stored, size_n=n, size_k=k, bias=layer.bias)

    return apply, weight.t(), bias


def gated(layer, gain):
    def function(x, residual):
        total = x + residual
        gate, up = layer(F.rms_norm(total, (len(gain),), gain.to(x.dtype), 1e-6)).chunk(2, -1)
        return F.silu(gate) * up, total

    return function


def rewrite(function, *inputs, tokens=(1, 64), force=True):
    """As in an engine: one graph for a range of token counts."""
    torch.compiler.reset()
    backend = RecordingBackend()
    backend.pipeline = VllmPass()
    backend.pipeline.force = force  # Whatever the environment says.
    backend.pipeline.card, backend.pipeline.strict = HOPPER, True
    for tensor in inputs:
        torch._dynamo.mark_dynamic(tensor, 0)
    with pass_context(Range(*tokens)):
        return torch.compile(function, backend=backend, fullgraph=True)(*inputs), backend


def marlins_packing_is_vllms():
    values = torch.randint(16, (128, 48))
    assert torch.equal(marlin_words(values).flatten(), marlin_weights(values.t()).flatten())


FORMATS = [
    (on_machete, BF16, WIDTH, {}),
    (on_machete, FP16, WIDTH, {"group": 0, "has_zeros": False}),
    (on_marlin, BF16, WIDTH, {"has_zeros": True}),
    (on_marlin, FP16, 96, {"group": -1}),  # Both N and K are padded.
    (on_marlin_fp4, FP16, WIDTH, {}),
    (on_marlin_fp4, BF16, WIDTH, {}),
    (on_marlin_fp4, BF16, WIDTH, {"group": 32}),
    *[(on_marlin, BF16, WIDTH, {"reorders": True})] * MARLIN_REORDERS,
]


def each_format(formats):
    for make, dtype, k, options in formats:
        layer, weight, bias = make(2 * k, k, dtype, **options)
        gain, inputs = parameter(randn(k, dtype=dtype)), [randn(5, k, dtype=dtype) for _ in "xr"]
        results, backend = rewrite(function := gated(layer, gain), *inputs)
        context = make.__name__, options, str(backend.report)
        assert backend.report.counts["quant_matmul"] == 1, context
        (call,) = backend.calls(torch.ops.fusion.quant_matmul.default)
        assert call.kwargs["constant_weights"] and call.args[3], context
        assert k != WIDTH or (call.kwargs["norm"] and call.kwargs["activation"]), context
        plain = gated(lambda x, weight=weight, bias=bias: x @ weight + bias, gain)
        exact = plain(*(each.double() for each in inputs))
        for result in zip(results, function(*inputs), exact, strict=True):
            assert_accurate(*result)


def is_left(reason, apply, dtype=BF16, **options):
    x = randn(5, WIDTH, dtype=dtype)
    try:
        _, backend = rewrite(apply, x, **options)
    finally:
        fault.how = None
    assert not backend.report.counts and reason in str(backend.report), str(backend.report)
    assert not backend.calls(torch.ops.fusion.quant_matmul.default)


def what_is_left_alone():
    apply = on_machete(WIDTH, WIDTH, BF16)[0]
    disagreement.cache_clear()
    is_left("Marlin is faster", on_marlin_fp4(WIDTH, WIDTH, BF16)[0], force=False)
    is_left("for graphs of up to 64 tokens", apply, tokens=(65, 8192))
    assert not disagreement.cache_info().currsize
    if MARLIN_REORDERS:
        is_left(
            "cut across ranks", on_marlin(WIDTH, WIDTH, BF16, reorders=True, is_k_full=False)[0]
        )


def a_changed_packing_is_noticed():
    def fails_once(out):
        fault.how = None
        raise RuntimeError("no kernel")

    swapped = [*range(WIDTH - 2), WIDTH - 1, WIDTH - 2]
    for make in (on_machete, on_marlin):
        disagreement.cache_clear()
        apply, fault.how = make(WIDTH, WIDTH, BF16)[0], lambda out: out[:, swapped]
        is_left("gives other results on a random layer", apply)
    disagreement.cache_clear()
    fault.how = fails_once
    is_left("raised RuntimeError: no kernel", apply)
    disagreement.cache_clear()


def a_kind_is_checked_once_and_leaves_no_trace():
    first, second = (on_machete(WIDTH, WIDTH, BF16)[0] for _ in range(2))
    x, fault.calls = randn(5, WIDTH), 0
    state = torch.get_rng_state()
    _, backend = rewrite(lambda x: second(first(x)), x)
    assert backend.report.counts == {"quant_matmul": 2} and fault.calls == 1
    assert torch.equal(state, torch.get_rng_state())


if __name__ == "__main__":
    current_platform.import_kernels()
    torch.manual_seed(0)
    stand_ins = stand_in() if DEVICE == "cpu" else None
    with (
        torch.no_grad(),
        torch._inductor.config.patch(enable_auto_functionalized_v2=False),
        set_current_vllm_config(VllmConfig()),
    ):
        marlins_packing_is_vllms()
        each_format(FORMATS)
        what_is_left_alone()
        if stand_ins:
            a_changed_packing_is_noticed()
            a_kind_is_checked_once_and_leaves_no_trace()
    print("all agree")
