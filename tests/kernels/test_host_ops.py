"""The ops that exist to stand in for a host's, and running an op into the host's memory."""

import pytest
import torch

from fusion_kernels.moe.route import MoeRoute
from fusion_kernels.norm.add_rms_norm import RmsNorm
from fusion_kernels.norm.hc_head import HcHead
from tests.harness import DEVICE, indices, randn
from tests.kernels.helpers import DTYPES, check_op

pytestmark = [pytest.mark.slow, pytest.mark.oldest]
ops = torch.ops.fusion


@pytest.mark.parametrize("dtype", DTYPES)
def test_rms_norm(dtype):
    check_op(RmsNorm, randn(3, 5, 96, dtype=dtype)[:, 1:, :80], randn(80), 1e-2)


@pytest.mark.parametrize(("pairs", "interleaved"), [(32, False), (32, True), (12, False)])
def test_rope_in_place(pairs, interleaved):
    table, positions = randn(9, 2 * pairs), indices([8, 0, 3])
    for _ in range(2):
        qkv = randn(3, 8, 64)
        q, k, v = qkv.split((4, 2, 2), 1)
        options = {"rotary_dim": 2 * pairs, "interleaved": interleaved}
        expected = torch.cat(
            (*ops.qk_norm_rope(q, k, *table.chunk(2, 1), positions, **options), v), 1
        )
        ops.rope_in_place(q, k, table, positions, interleaved)
        assert torch.equal(qkv, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_repetition_penalties(dtype):
    logits, penalties = randn(3, 5001, dtype=dtype)[:, 1:], indices([1, 2, 0.5], torch.float32)
    prompt, output = torch.rand(2, 3, 5000, device=DEVICE) < 0.1
    prompt[:, 2000:] = output[:, 2000:4990] = False
    logits[:, :50] = -torch.inf
    factors = torch.where(logits > 0, 1 / penalties[:, None], penalties[:, None])
    expected = torch.where(prompt | output, logits * factors, logits).to(dtype)
    ops.repetition_penalties(logits, prompt, output, penalties)
    assert torch.equal(logits, expected)


@pytest.mark.parametrize(("tokens", "streams", "hidden"), [(2, 4, 4096), (3, 3, 100), (270, 2, 16)])
def test_hc_head(tokens, streams, hidden):
    x = randn(streams, tokens, hidden).transpose(0, 1)
    x[1] = 0
    weight = randn(streams, streams * hidden, dtype=torch.float32, scale=hidden**-0.5)
    check_op(HcHead, x, weight, indices([0.7], torch.float32), randn(streams).float(), 1e-3, 0.1)


@pytest.mark.parametrize("fits", [True, False])
def test_running_into_given_memory(fits):
    for _ in range(2):
        logits = randn(3, 8)
        weights = torch.empty(3, 2, device=DEVICE) if fits else torch.empty(2, 3, device=DEVICE).t()
        ids = torch.empty(3, 2, dtype=torch.int32 if fits else torch.int64, device=DEVICE)
        MoeRoute.run_into([weights, ids], logits, 2)
        expected = ops.moe_route(logits, 2)
        assert torch.equal(weights, expected[0]) and torch.equal(ids.int(), expected[1])
