"""An op's first call compiles the kernels of the batches that are expected, and no others."""

from unittest import mock

import pytest
import torch
from triton import JITFunction, knobs
from triton.backends.compiler import GPUTarget

from fusion_kernels.cards.card import HOPPER
from fusion_kernels.linear.fused_linear import FusedLinear
from fusion_kernels.linear.quant_matmul import QuantMatmul
from fusion_kernels.moe.experts import MoeExperts
from fusion_kernels.moe.router_linear import RouterLinear
from fusion_kernels.runtime import op, side_by_side
from tests.harness import randn
from tests.kernels.helpers import check_op
from tests.kernels.variants import empty, variant, variants

COUNTS = [1, 2, 8, 16, 24, 32, 64]


@pytest.fixture(autouse=True)
def expecting():
    op.expect_tokens(COUNTS)
    yield
    op.expect_tokens(())


def linear(x):
    return FusedLinear.bind(x, [empty(2048, 2048)], [], x, norm=True, residual=x)


def block_fp8(x):
    weights, scales = [empty(4096, 2048, dtype=op.FP8)], [empty(32, 16, dtype=torch.float32)]
    return QuantMatmul.bind(x, weights, scales, [], quantize=True, group=128)


def experts(x):
    ids, shares = empty(len(x), 8, dtype=torch.int32), empty(len(x), 8)
    return MoeExperts.bind(x, ids, shares, empty(128, 1536, 2048), empty(128, 2048, 768))


def router(x):
    return RouterLinear.bind(x, empty(128, 2048), None, x, True)


@pytest.mark.parametrize("call", [linear, block_fp8, experts, router])
def test_the_kernels_of_smaller_batches_are_foreseen_once(call, monkeypatch):
    found = []
    monkeypatch.setattr(side_by_side.Rehearsal, "_compile", lambda _, *x: found.append(variant(*x)))
    for tokens, new in ((24, COUNTS[:5]), (16, []), (64, COUNTS[5:]), (64, [])):
        found.clear()
        op.foresee(call(empty(tokens, 2048)), HOPPER)
        assert set(found) == set().union(*(variants(call(empty(n, 2048))) for n in new))


def test_the_stride_of_scales_makes_no_variant():
    assert variants(block_fp8(empty(24, 2048))) == variants(block_fp8(empty(32, 2048)))


def nothing(x):
    pass


def test_a_kernel_that_fails_in_a_thread_is_compiled_by_its_first_launch():
    compiled, x = mock.Mock(), torch.zeros(4)
    with (
        mock.patch("triton.runtime.jit.driver") as driver,
        mock.patch("triton.compiler.compile", side_effect=[OSError, compiled]),
    ):
        driver.active.get_current_target.return_value = GPUTarget("cuda", 90, 32)
        kernel = JITFunction(nothing)
        with side_by_side.compiling():
            side_by_side.Rehearsal([x], HOPPER, True)._first_launch(kernel, 1, {"x": x})
        kernel[(1,)](x=x)
    assert compiled.mock_calls


@pytest.mark.gpu
def test_smaller_batches_compile_nothing(monkeypatch):
    weights, compiled = [randn(1024, 1280, dtype=torch.bfloat16) / 32], []
    for tokens in reversed(COUNTS):
        x = randn(tokens, 1280, dtype=torch.bfloat16)
        check_op(FusedLinear, x, weights, [], x, True)
        monkeypatch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **x: compiled.append(x))
    assert not compiled
