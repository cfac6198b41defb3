"""`python -m tests.vllm.on_humming`: dense layers and experts that Humming's own code has packed.

Without a GPU, stand-ins take the place of its CUDA kernels. They know the order of scales, zero
points and biases by inverting its Python code, and take its tiles for Marlin's.
"""

import contextlib
import json
from types import SimpleNamespace
from unittest import mock

import humming
import torch
from humming import device, transform
from humming.forward import humming_forward
from humming.schema import HummingWeightSchema
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.platforms import current_platform

from fusion_kernels.moe.four_bit_experts import FourBitExperts
from fusion_kernels.moe.route import MoeRoute
from fusion_kernels.runtime.op import FP8
from fusion_passes.testing.accuracy import assert_accurate
from fusion_passes.vllm.takeovers import four_bit_experts
from fusion_patterns.idioms.quant.packing_check import disagreement
from tests.harness import DEVICE, parameter, randn
from tests.kernels.four_bit_cases import E0M3, E2M1, marlin_words, words
from tests.vllm import four_bit
from tests.vllm.four_bit import BF16, FP16, WIDTH, fault, is_left, nibbles

LAUNCH = (
    "launch_kernel.out(Tensor configs, Tensor a, Tensor b, Tensor bs, Tensor? bs2, Tensor? as_, "
    "Tensor? as2, Tensor? bzp, Tensor? bias, Tensor(a!) c, Tensor? sorted_ids, Tensor? expert_ids, "
    "Tensor? num_tokens_padded, Tensor? expert_layout, Tensor(b!) locks, SymInt top_k, "
    "SymInt valid_shape_m, bool should_check_tensor=True) -> ()"
)
VALUES = {"float4e2m1": E2M1, "float4e0m3": E0M3}
DTYPES = {
    "int4": ("uint4", None),
    "signs": ("float4e0m3", None),
    "nvfp4": ("float4e2m1", "float8e4m3"),
    "mxfp4": ("float4e2m1", "float8e8m0"),
}
"""Of the weights and their scales."""


def product(layer, x, packed, scales, factor, zeros, bias):
    def in_order(stored, is_by_row):
        def permute(each):
            return transform.transform_humming_weight_scale(each.t(), is_by_row)

        return four_bit.unpermuted(stored.double(), permute)

    n, k = layer["shape_n"], layer["shape_k"]
    values = four_bit.unpacked(packed, marlin_words, n, k).t().unflatten(0, (len(scales), -1))
    if layer["b_dtype"] == "uint4":
        values = values - (8 if zeros is None else in_order(nibbles(zeros), False)[:, None])
    else:
        values = VALUES[layer["b_dtype"]][values] * (1 if factor is None else factor)
    weight = values * in_order(scales, not layer["weight_scale_group_size"])[:, None]
    bias = 0 if bias is None else in_order(bias[None], True)
    out = four_bit.finished(x, weight.reshape(k, n)[: x.shape[1]], bias)
    return out[:, : n - layer["pad_shape_n"]]


def stand_in(stack):
    layers = []

    def prepare(layer, *_):
        layers.append(json.loads(layer))
        return torch.full((4,), len(layers) - 1)

    def launch(kernels, x, packed, scales, factor, _, __, zeros, bias, out, *rest):
        out.copy_(product(layers[kernels[0]], x, packed, scales, factor, zeros, bias))

    def repack(inputs, **_):
        return torch.stack([marlin_words(nibbles(w)).view(-1, 2 * len(w)) for w in inputs])

    def convert(packed, *_, check_only=False, **__):
        """Random bits are as good in any code. Only gate and up are said to have no -8."""
        return torch.tensor(packed.shape[-2] == 512) if check_only else packed

    library = stack.enter_context(torch.library._scoped_library("humming", "FRAGMENT"))
    library.define(LAUNCH)
    library.impl("launch_kernel.out", launch, "CPU")
    library.impl("launch_kernel.out", lambda *_: None, "Meta")
    library.impl("prepare_kernels", humming.ops.gemm._prepare_kernels_op, "CPU")
    device.current_device._value = SimpleNamespace(sm_version=90, sm_major=9, is_ppu=False)
    for name, replacement in {
        "humming.device.DeviceInfo.__new__": lambda *_: device.current_device,
        "humming.kernel.humming.HummingKernel.prepare_kernels": prepare,
        "humming.kernel.humming.HummingKernel._resolve_configs": lambda *_: [{}] * 3,
        "humming.ops.utils._launcher_inited": True,
        "humming.ops.gemm._should_use_torch_op": lambda _: True,  # Eager calls too.
        "torch.cuda.device": contextlib.nullcontext,
        "humming.ops.repack_weight": repack,
        "humming.ops.convert_weight": convert,
        "humming.ops.pack_weight": lambda values, *_, **__: words(values),
        "humming.ops.unpack_weight": lambda packed, *_, **__: nibbles(packed),
        "humming.tune.get_heuristics_config": lambda **_: [],
    }.items():
        stack.enter_context(mock.patch(name, replacement))


def on_humming(n, k, dtype, kind="int4", group=32, has_zeros=False, **settings):
    """A layer as a function of x, its weight as [K, N] in float64, and its bias."""
    values, grid = torch.randint(16, (n, k)), (n, k // (group or k))
    scales, zeros = (torch.rand(grid) + 0.5) / 32, torch.randint(16, grid) if has_zeros else 8
    tensors = {"weight": words(values), "bias": torch.randn(n).to(dtype)}
    if has_zeros:
        tensors["zero_point"] = words(zeros.t()).t().contiguous()
        zeros = zeros[..., None]
    if kind == "nvfp4":
        tensors |= {"weight_scale": (scales * 256).to(FP8), "weight_scale_2": torch.tensor([0.004])}
    else:
        tensors["weight_scale"] = scales.to(torch.float8_e8m0fnu if kind == "mxfp4" else dtype)
    values, (b_dtype, bs_dtype) = values.view(*grid, -1), DTYPES[kind]
    weight = values - zeros if kind == "int4" else VALUES[b_dtype][values]
    weight = weight * tensors.get("weight_scale_2", 1)
    weight = (weight * tensors["weight_scale"].double()[..., None]).view(n, k).t().to(DEVICE)
    schema = HummingWeightSchema(
        b_dtype=b_dtype, bs_dtype=bs_dtype, weight_scale_group_size=group, has_zero_point=has_zeros,
        weight_scale_2_type="tensor" if kind == "nvfp4" else None,
    )  # fmt: skip
    tensors = {name: each.to(DEVICE) for name, each in tensors.items()}
    config, packed = transform.prepare_and_transform_humming_tensors(
        tensors, n, k, schema, pad_n_to_multiple=256, pad_k_to_multiple=128, has_bias=True,
        torch_dtype=dtype,
    )  # fmt: skip
    given = {name: parameter(each) for name, each in packed.items()}
    given |= {"locks": torch.zeros(2048, dtype=torch.int32, device=DEVICE)}
    given |= {"compute_config": json.dumps({"gemm_type": "dense", **settings})}
    return lambda x: humming_forward(config, x, **given), weight, tensors["bias"]


FORMATS = [
    (on_humming, BF16, WIDTH, {"has_zeros": True}),
    (on_humming, FP16, WIDTH, {"group": 0}),
    (on_humming, BF16, WIDTH, {"kind": "signs"}),
    (on_humming, FP16, 96, {"kind": "nvfp4", "group": 16}),  # Both N and K are padded.
    (on_humming, BF16, WIDTH, {"kind": "mxfp4"}),
]


def what_is_left_alone():
    is_left("for float16, Humming", on_humming(256, WIDTH, FP16, "mxfp4")[0], dtype=FP16)
    is_left("batch invariant", on_humming(256, WIDTH, BF16, use_batch_invariant=True)[0])
    disagreement.cache_clear()
    fault.how = lambda out: out.roll(1, 1)
    is_left("gives other results on a random layer", on_humming(256, WIDTH, BF16)[0])


def apply_experts(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **_):
    from tests.vllm.four_bit_experts import mixed

    def one(index, expert, x):
        names = (
            name.format(index + 1) for name in ("w{}_scale", "g{}_alphas", "w{}_zp", "w{}_bias")
        )
        tensors = (w1, w2)[index], *(getattr(self.quant_config, name) for name in names)
        layer = json.loads(self.humming_configs[("w13", "w2")[index]].to_str())
        return product(layer, x, *(t if t is None else t[expert] for t in tensors))

    self.estimate_local_valid_shape_m(topk_ids)  # It needs a forward context.
    output.copy_(mixed(one, hidden_states, topk_weights, topk_ids, activation))


def experts(stack):
    from vllm.model_executor.layers.fused_moe.experts import fused_humming_moe as theirs

    from tests.vllm.experts import route
    from tests.vllm.four_bit_experts import loaded
    from tools.four_bit_mixtures import forward, one_rank

    stack.enter_context(one_rank(DEVICE))
    if DEVICE == "cpu":
        stack.enter_context(mock.patch("torch.Tensor.cuda", lambda x: x))
        theirs.HummingIndexedExperts.apply = apply_experts
        theirs.create_humming_locks = lambda _: None
    for name in ("AWQ", "W4A16", "NVFP4", "gpt-oss"):
        config, runner = loaded(name, "humming")
        given = four_bit_experts.arguments(runner.routed_experts)
        x, logits = randn(5, runner.moe_config.hidden_dim), randn(5, 4).argsort().to(BF16)
        with set_forward_context(None, config):
            expected = forward(runner, x, logits).clone()
        assert given[0] == "humming" and route(config) == (2, []), (name, route(config))
        shares, ids = MoeRoute.run(logits, 2, "softmax", True)
        exact = FourBitExperts.bind(x.double(), ids, shares, *given).reference()
        assert_accurate(forward(runner, x, logits), expected, exact)
        assert (expected - exact).norm() < 0.02 * exact.norm(), name
    # Padded to 512 rows and 256 columns, its tensors have the shapes of a wider layer's.
    assert "has padded" in route(loaded("W4A16", "humming", (4, 2, 256, 192))[0])[1][0]


if __name__ == "__main__":
    current_platform.import_kernels()
    torch.manual_seed(0)
    with contextlib.ExitStack() as stack, torch.no_grad():
        stack.enter_context(torch._inductor.config.patch(enable_auto_functionalized_v2=False))
        stack.enter_context(set_current_vllm_config(VllmConfig()))
        if DEVICE == "cpu":
            stand_in(stack)
        four_bit.each_format(FORMATS)
        if DEVICE == "cpu":
            what_is_left_alone()
        experts(stack)
    print("all agree")
