import pytest
import torch
from torch._inductor import lowering
from torch._inductor.utils import run_and_get_code

from tests.harness import randn
from tests.kernels.op_calls import every_call

ops = torch.ops.fusion


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_generated_calls_follow_their_tensors(dynamic):
    def function(x, weight, cos, sin):
        out, total = ops.fused_linear(x, [weight, weight], [], x, norm=True, activation="gelu")
        q, k = out.unflatten(1, (3, 8)).split((2, 1), 1)
        rotated = ops.qk_norm_rope(q, k, cos, sin, norm="head", out_dtype=torch.float32)
        # Two sites that differ only in a constant.
        gates = [ops.gated_activation(total, limit=limit) for limit in (0.5, 1.0)]
        return *rotated, *gates

    def inputs(tokens, offset=0):
        x = randn(tokens * 32 + 1)[offset:][: tokens * 32].view(tokens, 32)
        return x, randn(24, 32), randn(tokens, 4), randn(tokens, 4)

    compiled = torch.compile(function, dynamic=dynamic)
    _, (code,) = run_and_get_code(compiled, *inputs(5))
    assert code.count(".at_site(") == 4
    for case in [(5,), (5,), (5, 1), *([(7,), (70,), (5,)] * dynamic)]:
        arguments = inputs(*case)
        torch.testing.assert_close(compiled(*arguments), function(*arguments))


@pytest.mark.oldest
def test_inductor_knows_every_op_and_so_prints_no_operands():
    overloads = (getattr(ops, name).default for name in every_call())
    assert not [op for op in overloads if op not in lowering.lowerings]
