from dataclasses import replace

import pytest
import torch

from fusion_kernels.attention.config import AttentionSizes, attention_config
from fusion_kernels.attention.dense import Attention
from fusion_kernels.attention.quantised import AttentionQuant
from fusion_kernels.cards.card import card_of
from tests.harness import indices, randn
from tests.kernels.helpers import launch
from tests.kernels.quant_cases import EIGHT_BITS, assert_same_steps, scalar

pytestmark = [pytest.mark.slow, pytest.mark.newest]
ops = torch.ops.fusion
SCHEMES = {
    "static": {"static_scale": scalar(0.004)},
    "groups": {"group": 64, "dtype": torch.int8},
    "by column": {"group": 64, "column_major": True, "power_of_two": True},
}


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
@pytest.mark.parametrize(("queries", "splits"), [(1, 4), (40, 1)])
def test_the_epilogue_is_the_quantiser_after_attention(scheme, queries, splits):
    q, k, v = randn(2, queries, 4, 64), randn(2, 2, 130, 64), randn(2, 2, 130, 192)
    mask = randn(1, 1, queries, 130) < 1
    config = attention_config(AttentionSizes(2 * queries, 4, 192, 2, 1), card_of(q.device))
    config = replace(config, block_keys=32, min_tiles=1, max_splits=splits, programs=64)
    steps, scales = launch(AttentionQuant, config, q, k, v, mask, **scheme)
    plain = launch(Attention, config, q, k, v, mask)
    expected = ops.quantize(plain.flatten(2), **scheme)
    assert_same_steps(steps, expected[0])
    torch.testing.assert_close(scales, expected[1], rtol=1e-6, atol=0)


def test_a_prefill_without_a_mask():
    q, (k, v) = randn(1, 40, 4, 64), randn(2, 1, 2, 40, 64)
    steps, scales = ops.attention_quant(q, k, v, causal=True, group=64)
    expected = ops.quantize(ops.attention(q, k, v, causal=True).flatten(2), group=64)
    assert_same_steps(steps, expected[0])
    torch.testing.assert_close(scales, expected[1], rtol=1e-6, atol=0)
    with pytest.raises(ValueError, match="a static scale, or unbounded groups within a head"):
        ops.attention_quant(q, k, v, group=128)


@pytest.mark.parametrize("dtype", EIGHT_BITS, ids=str)
def test_paged_attention_into_8_bits(dtype):
    q, (k, v), scale = randn(3, 4, 64), randn(2, 4, 2, 16, 64), scalar(0.004)
    batch = q, k, v, indices([[3, 0], [1, 2]]), indices([0, 1, 3]), indices([20, 31])
    wide, out = torch.empty_like(q, dtype=torch.float32), torch.empty_like(q, dtype=dtype)
    ops.paged_attention_into(wide, *batch)
    ops.paged_attention_into(out, *batch, out_scale=scale)
    assert_same_steps(out, ops.quantize(wide, dtype, scale)[0])
