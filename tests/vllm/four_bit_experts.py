"""`python -m tests.vllm.four_bit_experts`: the `moe` pass on vLLM's layer in each 4-bit format.

Without a GPU, stand-ins take the place of its kernels. They know a packing by inverting vLLM's own
Python code for it.
"""

import functools
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves
from vllm.model_executor.layers.fused_moe.experts import gpt_oss_triton_kernels_moe as gpt_oss
from vllm.model_executor.layers.fused_moe.experts import marlin_moe
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from fusion_kernels.cards.card import HOPPER
from fusion_kernels.moe.four_bit_experts import FourBitExperts
from fusion_kernels.moe.route import MoeRoute
from fusion_passes.testing.accuracy import assert_accurate
from fusion_passes.vllm.takeovers import experts, four_bit_experts
from tests.harness import DEVICE, randn
from tests.kernels.four_bit_cases import E2M1
from tests.vllm import four_bit
from tests.vllm.experts import route
from tools import four_bit_mixtures
from tools.four_bit_mixtures import forward

SIZES = 4, 2, 256, 256
BACKENDS = [(name, "marlin") for name in four_bit_mixtures.FORMATS] + [("gpt-oss", "triton")]


def loaded(name, backend="marlin", sizes=SIZES, **options):
    with as_on_hopper():
        return four_bit_mixtures.loaded(name, sizes, DEVICE, backend, **options)


def as_on_hopper():
    answers = {"is_cuda": lambda: True}
    if DEVICE == "cpu":
        answers |= {
            "is_cuda_alike": lambda: True,
            "is_out_of_tree": lambda: False,
            "get_device_capability": lambda *_: DeviceCapability(9, 0),
            "is_device_capability": lambda wanted: wanted in (90, (9, 0)),
            "has_device_capability": lambda least: (
                least <= (90 if isinstance(least, int) else (9, 0))
            ),
        }
    return mock.patch.multiple(current_platform, **answers)


def gated(both, activation):
    if activation.value == "swigluoai":
        gate, up = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
        return gate * (1.702 * gate).sigmoid() * (up + 1)
    return torch.nn.functional.silu(both.chunk(2, 1)[0]) * both.chunk(2, 1)[1]


def mixed(product, x, shares, ids, activation):
    """`product` takes the layer's number, the expert and x."""
    parts = x.new_zeros(*ids.shape, x.shape[1])
    for expert in ids.unique().tolist():
        chosen = (ids == expert).nonzero(as_tuple=True)
        parts[chosen] = product(1, expert, gated(product(0, expert, x[chosen[0]]), activation))
    return (parts * shares[..., None]).sum(1).to(x.dtype)


def fused_marlin_moe(*, hidden_states, topk_weights, topk_ids, activation, output, **given):
    roles = {
        "b_q_weight": "w{}", "b_scales": "w{}_scale", "b_zeros": "w{}_zeros", "b_bias": "bias{}",
        "global_scale": "global_scale{}",
    }  # fmt: skip

    def product(index, expert, x):
        found = {role: given[name.format(index + 1)] for role, name in roles.items()}
        found = {role: x if x is None else x[expert] for role, x in found.items()}
        found |= {"a": x, "b_type_id": given["quant_type_id"], "size_k": x.shape[1]}
        found["size_n"] = found["b_scales"].shape[1]
        names = (each.name for each in torch.ops._C.marlin_gemm.default._schema.arguments)
        return four_bit.marlin_gemm(*(found.get(name.removesuffix("_or_none")) for name in names))

    return output.copy_(mixed(product, hidden_states, topk_weights, topk_ids, activation))


def triton_kernel_moe_forward(*, hidden_states, w1, w2, gating_output, topk, quant_config, **_):
    def product(index, expert, x):
        precision, bias = (
            getattr(quant_config, f"w{index + 1}_{name}") for name in ("precision", "bias")
        )
        pairs, scales = (
            each.storage.layout.unswizzle_data(each.storage.data)[expert]
            for each in ((w1, w2)[index], precision.weight_scale)
        )
        values = E2M1[torch.stack([pairs & 15, pairs >> 4], 1).flatten(0, 1).int()]
        scales = (2.0 ** (scales.double() - 127)).repeat_interleave(32, 0)
        return four_bit.finished(x, values * scales[: len(values), : values.shape[1]], bias[expert])

    for precision in (quant_config.w1_precision, quant_config.w2_precision):  # As the real one.
        storage = precision.weight_scale.storage
        storage.data = storage.data.view(torch.uint8)
    best, ids = gating_output.float().topk(topk)
    return mixed(product, hidden_states, best.softmax(1), ids, gpt_oss.MoEActivation.SWIGLUOAI)


def stand_in():
    library = four_bit.stand_in()
    # An AWQ checkpoint's random bits are as good in any order.
    library.impl("awq_marlin_repack", lambda w, k, n, *_: w.reshape(k // 16, 2 * n), "CPU")
    library.impl("gptq_marlin_repack", lambda w, *_: four_bit.ops.gptq_marlin_repack(w), "CPU")
    marlin_moe.fused_marlin_moe = fused_marlin_moe
    gpt_oss.triton_kernel_moe_forward = triton_kernel_moe_forward
    from triton_kernels.tensor_details import layout

    layout.cuda_capability_geq, layout.is_hip_cdna4 = lambda major: major <= 9, lambda: False
    return library


def each_format():
    for name, backend in BACKENDS:
        # vLLM pads both of gpt-oss's sizes for Marlin, and their scales for Triton.
        sizes = (4, 2, 192, 160) if name == "gpt-oss" else SIZES
        dtype = torch.float16 if name == "AWQ" else torch.bfloat16
        config, runner = loaded(name, backend, sizes, dtype=dtype)
        given = four_bit_experts.arguments(runner.routed_experts)
        before = [x.clone() for x in tree_leaves(given) if torch.is_tensor(x)]
        x, logits = (
            randn(19, runner.moe_config.hidden_dim, dtype=dtype),
            randn(19, 4).argsort().to(dtype),
        )
        theirs, state = forward(runner, x, logits).clone(), torch.get_rng_state()
        assert route(config) == (1 if backend == "triton" else 2, []), (name, route(config))
        after = [
            x
            for x in tree_leaves(four_bit_experts.arguments(runner.routed_experts))
            if torch.is_tensor(x)
        ]
        assert all(
            torch.equal(a.view(torch.uint8), b.view(torch.uint8))
            for a, b in zip(before, after, strict=True)
        )
        assert torch.equal(state, torch.get_rng_state())
        shares, ids = MoeRoute.run(logits, 2, "softmax", True)
        exact = FourBitExperts.bind(x.double(), ids, shares, *given).reference()
        found = forward(runner, x, logits)
        assert torch.equal(found, FourBitExperts.run(x, ids, shares, *given))
        assert_accurate(found, theirs, exact)
        assert (theirs - exact).norm() < 0.02 * exact.norm(), name


def larger_batches_are_vllms():
    config, runner = loaded("gpt-oss", "triton")
    layer, x, logits = runner.routed_experts, randn(9, SIZES[2]), randn(9, 4).argsort().bfloat16()
    theirs = forward(runner, x, logits).clone()
    with mock.patch.object(experts, "card_of", lambda device: HOPPER):
        assert route(config, force=False) == (1, [])
    assert layer.forward_monolithic.most_tokens == 8
    assert torch.equal(forward(runner, x, logits), theirs)
    assert not torch.equal(forward(runner, x[:8], logits[:8]), theirs[:8])


def a_changed_packing_is_noticed():
    """Also where the weights are all alike, as in a dummy checkpoint."""
    changes = {
        "GPTQ": (marlin_moe, "fused_marlin_moe", "w2", lambda w: w.roll(1, 1)),
        "AWQ": (marlin_moe, "fused_marlin_moe", "w1_zeros", lambda zeros: zeros.roll(1, 2)),
        "gpt-oss": (gpt_oss, "triton_kernel_moe_forward", "gating_output", lambda x: 2 * x),
    }
    for name, (module, function, argument, change) in changes.items():
        config, runner = loaded(name, "triton" if module is gpt_oss else "marlin")
        for each in four_bit_experts.arguments(runner.routed_experts)[1]:
            each.zero_()

        def changed(theirs, argument, change, **given):
            return theirs(**{**given, argument: change(given[argument])})

        stand_in = functools.partial(changed, getattr(module, function), argument, change)
        four_bit_experts.outcomes.clear()
        with mock.patch.object(module, function, stand_in):
            _, (reason,) = route(config)
        assert "gives other results than our reading" in reason, reason
        assert not {"forward_modular", "forward_monolithic"} & vars(runner.routed_experts).keys()
    four_bit_experts.outcomes.clear()
    with mock.patch.object(module, function, side_effect=RuntimeError("no kernel")) as theirs:
        for _ in range(2):
            assert route(config)[1][0].endswith("raised RuntimeError: no kernel")
    assert theirs.call_count == 1
    four_bit_experts.outcomes.clear()


def a_kernel_that_keeps_the_random_weights_stops_the_start():
    """If it keeps only their address, it then reads whatever lies there, or fails."""
    config, _ = loaded("GPTQ")
    theirs = marlin_moe.fused_marlin_moe

    def keeping(later, seen, **given):
        seen.append(given["w2_scale"].clone())
        return theirs(**{**given, "w2_scale": later(seen[1]) if seen[2:] else seen[-1]})

    for later in (torch.clone, lambda x: x * torch.nan, mock.Mock(side_effect=RuntimeError)):
        with (
            mock.patch.object(
                marlin_moe, "fused_marlin_moe", functools.partial(keeping, later, [])
            ),
            pytest.raises(RuntimeError, match="has kept the random weights"),
        ):
            route(config)
        assert not four_bit_experts.outcomes


def weights_that_give_no_number_are_not_taken_for_damage():
    """As a dummy checkpoint's may."""
    for value in (0, torch.nan):
        config, runner = loaded("GPTQ")
        for each in four_bit_experts.arguments(runner.routed_experts)[2]:
            each.fill_(value)
        assert route(config) == (2, [])
        four_bit_experts.outcomes.clear()


def what_is_left_alone():
    config, runner = loaded("GPTQ")
    kernel = runner.routed_experts.quant_method.moe_kernel.fused_experts
    for name, value, reason in (
        ("input_dtype", torch.int8, "activations are quantised too"),
        ("w13_g_idx_sort_indices", torch.ones(4, 256), "reorders its activations"),
    ):
        with mock.patch.object(kernel, name, value, create=True):
            assert reason in route(config)[1][0]
    assert "one scale for a whole row" in route(loaded("GPTQ", sizes=(4, 2, 256, 128))[0])[1][0]


if __name__ == "__main__":
    current_platform.import_kernels()
    torch.manual_seed(0)
    stand_ins = stand_in() if DEVICE == "cpu" else None
    with four_bit_mixtures.one_rank(DEVICE):
        each_format()
        larger_batches_are_vllms()
        a_changed_packing_is_noticed()
        a_kernel_that_keeps_the_random_weights_stops_the_start()
        weights_that_give_no_number_are_not_taken_for_damage()
        what_is_left_alone()
    print("all agree")
