"""What the caller has switched on neither changes an op nor is changed by it."""

import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves, tree_map_only

from fusion_kernels.attention import library
from fusion_kernels.attention.dense import Attention
from fusion_kernels.cards.card import card_of
from fusion_kernels.linear.fused_linear import FusedLinear
from fusion_kernels.runtime import op
from fusion_kernels.runtime.ambient import isolated_in_float32
from tests.harness import DEVICE, randn
from tests.kernels.op_calls import copied, every_call

ops = torch.ops.fusion
CALLS = every_call()


def subclasses(base):
    return [found for each in base.__subclasses__() for found in (each, *subclasses(each))]


OPS = {each.overload._opname: each for each in subclasses(op.Op) if "overload" in vars(each)}


@contextlib.contextmanager
def everything_switched():
    dtype, precision = torch.get_default_dtype(), torch.get_float32_matmul_precision()
    torch.set_default_dtype(torch.float16)
    torch.set_float32_matmul_precision("medium")
    try:
        with (
            torch.autocast(DEVICE, torch.float16),
            torch.autocast("cpu", torch.float16),
            sdpa_kernel(SDPBackend.MATH),
            torch.device("meta"),
        ):
            yield
            assert torch.is_autocast_enabled(DEVICE) and torch.empty(1).is_meta
            assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_default_dtype(dtype)
        torch.set_float32_matmul_precision(precision)


def positional(name):
    call = OPS[name].bind(**CALLS[name])
    return [getattr(call, each.name) for each in call.overload._schema.arguments]


def outcome(function, arguments, context=contextlib.nullcontext):
    """The results, and the arguments afterwards."""
    arguments = copied(arguments)
    with context():
        leaves = tree_leaves((function(*arguments), arguments))
    return [each for each in leaves if isinstance(each, torch.Tensor)]


def test_every_op_has_a_call():
    assert CALLS.keys() >= {name for name, each in OPS.items() if "tests" not in each.__module__}


@pytest.mark.parametrize("name", CALLS)
def test_references_and_fake_functions(name):
    arguments = tree_map_only(torch.Tensor, torch.Tensor.cpu, positional(name))

    def reference(*given):
        return op.reference_of(OPS[name], *given)

    wanted = outcome(reference, arguments)
    for got, want in zip(outcome(reference, arguments, everything_switched), wanted, strict=True):
        assert got.dtype == want.dtype
        torch.testing.assert_close(got.double(), want.double(), rtol=1e-5, atol=1e-5)
    with FakeTensorMode() as mode:
        fakes = tree_map_only(torch.Tensor, mode.from_tensor, arguments)
        found = outcome(OPS[name].overload, fakes, everything_switched)
    assert [(x.dtype, x.device) for x in found] == [(x.dtype, x.device) for x in wanted]


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize("name", CALLS)
def test_a_plan_that_is_recorded_with_everything_switched(name):
    op.plans.clear()
    got = outcome(OPS[name].run, positional(name), everything_switched)
    op.plans.clear()
    torch.testing.assert_close(got, outcome(OPS[name].run, positional(name)), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("activation", ["silu", None])
def test_plans_that_call_cublas(dtype, activation):
    x, weights = randn(70, 64, dtype=dtype), [*randn(2, 16, 64, dtype=dtype, scale=0.1)]
    call = FusedLinear.bind(x, weights, [], **{"activation": activation} if activation else {})
    arguments = [getattr(call, each.name) for each in call.overload._schema.arguments]
    (want,) = FusedLinear.run(*arguments)
    out = torch.empty_like(want)
    for _ in range(2):  # The second round records anew.
        with everything_switched():
            FusedLinear.run_into([out], *arguments)
            results = [*FusedLinear.run(*arguments), *ops.fused_linear(*arguments), out]
        torch.testing.assert_close(results, [want] * 3)
        op.plans.clear()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_products_keep_all_of_float32(mode):
    x = torch.tensor([[1e4, 1e-4, -1e4] * 8], device=DEVICE)
    ones = torch.ones_like(x)
    with mode(), everything_switched():
        total = isolated_in_float32(x.device, F.linear, x, ones)
    assert total.dtype == torch.float32 and total.item() == pytest.approx(8e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 72, 128, 256])
@pytest.mark.parametrize(("keys", "causal"), [(200, True), (333, False), (1, False)])
def test_a_prefill_gets_pytorchs_default_kernel_whatever_is_switched(head_dim, keys, causal):
    q, (k, v) = randn(2, 200, 8, head_dim), randn(2, 2, 2, keys, head_dim)
    given, options = (q.transpose(1, 2), k, v), {"is_causal": causal, "enable_gqa": True}
    kernels = {SDPBackend.CUDNN_ATTENTION: library.cudnn, SDPBackend.FLASH_ATTENTION: library.flash}
    with sdpa_kernel([*kernels, SDPBackend.MATH]):  # Importing vLLM switches cuDNN's off.
        default = kernels[SDPBackend(torch._fused_sdp_choice(*given, **options))]
        expected = F.scaled_dot_product_attention(*given, **options).transpose(1, 2)
    op.plans.clear()
    with everything_switched():
        assert Attention.bind(q, k, v, causal=causal).library_kernel(card_of(q.device)) is default
        got = ops.attention(q, k, v, causal=causal)
    assert torch.equal(got, expected)


@pytest.mark.gpu
def test_prefills_in_threads_leave_the_sdpa_switches_alone():
    def prefill():
        for _ in range(300):
            ops.attention(q, k, k, causal=True)

    q, k, seen = randn(1, 256, 32, 128), randn(1, 8, 256, 128), set()
    threads = [threading.Thread(target=prefill) for _ in range(4)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        seen.add(torch.backends.cuda.math_sdp_enabled())
        threads[0].join(0.001)
    assert seen | {torch.backends.cuda.math_sdp_enabled()} == {True}
