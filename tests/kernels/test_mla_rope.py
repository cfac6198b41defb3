import pytest
import torch

from fusion_kernels.mla.rope import MlaRope, MlaRopeCache
from fusion_kernels.runtime.op import FP8
from tests.harness import DEVICE, indices, randn
from tests.kernels.helpers import DTYPES, check_op, far_apart

pytestmark = [pytest.mark.slow, pytest.mark.oldest]
ops = torch.ops.fusion
SENTINEL = 7.0


def inputs(*tokens, heads=3, kept=24, latent=40, rope=8, dtype=torch.bfloat16):
    q, down = (
        randn(*tokens, heads, kept + rope, dtype=dtype),
        randn(*tokens, latent + rope + 8, dtype=dtype),
    )
    return q, *down.split((latent, rope, 8), -1)[:2], *randn(2, tokens[-1], rope // 2, dtype=dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("style", [(False, False), (True, False), (True, True)])
def test_each_pairing(style, dtype):
    options = {"weight": randn(40), "eps": 3e-7, "weight_offset": 1.0}
    check_op(
        MlaRope, *inputs(2, 3, dtype=dtype), **options, interleaved=style[0], to_halves=style[1]
    )


@pytest.mark.parametrize(("heads", "kept"), [(16, 128), (20, 192), (2, 0)])
def test_deepseeks_sizes_with_a_table(heads, kept):
    *rows, _, _ = inputs(3, heads=heads, kept=kept, latent=512, rope=64)
    table = randn(2, 9, 32).repeat_interleave(2, -1)
    check_op(MlaRope, *rows, *table, indices([8, 0, 5]), randn(512), interleaved=True)


def test_to_halves_is_transformers_rotation():
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as model

    q, latent, k, cos, sin = inputs(1, 3, dtype=torch.float32)
    results = ops.mla_rope(q, latent, k, cos, sin, interleaved=True, to_halves=True)
    angles = (x.repeat(1, 1, 2) for x in (cos, sin))
    turned = model.apply_rotary_pos_emb_interleave(q[..., 24:], k[:, :, None], *angles, None, 2)
    torch.testing.assert_close((results[0][..., 24:], results[2][:, :, None]), turned)
    assert torch.equal(results[0][..., :24], q[..., :24])


def test_rows_that_are_far_apart():
    q, latent, k = far_apart(3, 80).split((32, 40, 8), 1)
    check_op(MlaRope, q[:, None], latent, k, *randn(2, 3, 4))


@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_the_fused_and_the_plain_write_store_the_same(dtype):
    rows, slots = inputs(6), indices([9, -1, 0, 12, 4])  # The last token has no slot.
    scale = torch.tensor(0.004, device=DEVICE) if dtype == FP8 else None  # Some values saturate.
    fused, plain, expected = (
        torch.full((3, 4, 48), SENTINEL, device=DEVICE).to(dtype) for _ in "abc"
    )
    caches = fused[:, None].split((40, 8), -1)
    results = ops.mla_rope_cache(*rows, *caches, slots, paged=True, scale=scale)
    torch.testing.assert_close(results, ops.mla_rope(*rows), rtol=0, atol=0)
    ops.mla_write_cache(*results[1:], plain, slots, scale)
    stored = torch.cat(results[1:], 1)[[0, 2, 4]].float()
    stored = stored if scale is None else (stored / scale).clamp(-448, 448)
    expected = expected.float().flatten(0, 1).index_copy(0, slots[[0, 2, 4]], stored).to(dtype)
    for cache in (fused, plain):
        assert torch.equal(cache.float().flatten(0, 1), expected.float())


@pytest.mark.parametrize("slots", [5, [6, 0, -2], [[0, 1, 2], [4, 9, 3]]])
def test_a_static_cache(slots):
    rows = inputs(2, 3)
    caches, expected = (
        [torch.full_like(randn(2, 1, 7, n), SENTINEL) for n in (40, 8)] for _ in "ab"
    )
    ops.mla_rope_cache(*rows, *caches, indices(slots))
    MlaRopeCache.bind(*rows, *expected, indices(slots)).reference()
    torch.testing.assert_close(caches, expected)
    assert (caches[0] != SENTINEL).any()
