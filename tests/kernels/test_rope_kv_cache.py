import pytest
import torch

from fusion_kernels.rope.rope_kv_cache import RopeKVCache
from fusion_kernels.runtime.op import FP8
from tests.harness import DEVICE, indices, randn
from tests.kernels.helpers import DTYPES, far_apart

SENTINEL = 7.0


def inputs(*tokens, dtype=torch.bfloat16):
    q, k, v = randn(*tokens, 8, 32, dtype=dtype).split((4, 2, 2), -2)
    return q, k, v, *randn(2, tokens[-1], 16, dtype=dtype)


def caches(rows, size, dtype=torch.bfloat16, order=(0, 1, 2, 3)):
    """k and v side by side in one allocation, whose dimensions lie in memory in `order`."""
    both = torch.empty_permuted((rows, 2, size, 64), order, device=DEVICE).fill_(SENTINEL)
    return both.to(dtype).split(32, -1)


def run(tensors, k_cache, v_cache, slots, **options):
    """Check the caches against the reference's, and return k and the places that were written."""
    expected = k_cache.clone(), v_cache.clone()
    wanted = RopeKVCache.bind(*tensors, *expected, slots, **options).reference()
    results = torch.ops.fusion.rope_kv_cache(*tensors, k_cache, v_cache, slots, **options)
    torch.testing.assert_close(results, wanted, equal_nan=True)
    torch.testing.assert_close(v_cache.float(), expected[1].float(), rtol=0, atol=0)
    if k_cache.dtype != FP8:
        torch.testing.assert_close(k_cache, expected[0])
    written = (k_cache.float() != SENTINEL).any(3).any(1)
    return results[1], written.nonzero().tolist()


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_static_cache_is_written_like_index_copy(dtype):
    tensors, (k_cache, v_cache) = inputs(2, 3, dtype=dtype), caches(2, 8, dtype)
    slots = indices([6, 0, 3])
    k, _ = run(tensors, k_cache, v_cache, slots, norm="head")
    for cache, x in ((k_cache, k), (v_cache, tensors[2])):
        blank = torch.full_like(cache, SENTINEL)
        assert torch.equal(cache, blank.index_copy(2, slots, x.transpose(1, 2)))


@pytest.mark.parametrize("return_k", [True, False])
def test_k_may_have_another_dtype_than_q(return_k):
    options = {"k_dtype": torch.float32, "return_k": return_k}
    k, _ = run(inputs(2, 3), *caches(2, 8, torch.float32), indices([6, 0, 3]), **options)
    assert k.dtype == torch.float32


@pytest.mark.parametrize(
    ("slots", "written"),
    [
        (6, [[0, 6], [0, 7], [1, 6], [1, 7]]),
        ([-2, 8, -9], [[0, 6], [1, 6]]),
        ([[0, 1, 2**40], [5, 4, 3]], [[0, 0], [0, 1], [1, 3], [1, 4], [1, 5]]),
    ],
    ids=["consecutive", "negative and outside", "per row"],
)
def test_static_slots(slots, written):
    assert run(inputs(2, 3), *caches(2, 8), indices(slots))[1] == written


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3), (0, 1, 3, 2)])
def test_paged_layouts(order):
    k_cache, v_cache = caches(3, 4, order=order)
    _, written = run(inputs(3), k_cache, v_cache, indices([11, 0, 4], torch.int32), paged=True)
    assert written == [[0, 0], [1, 0], [2, 3]]


def test_padding_and_outside_slots_write_nothing():
    tensors = inputs(4)
    tensors[1][1:], tensors[2][1:] = torch.nan, torch.nan
    assert run(tensors, *caches(3, 4), indices([3, -1, -1, 12]), paged=True)[1] == [[0, 3]]


@pytest.mark.parametrize(("slots", "stored"), [(range(5), 5), (range(11), 8), ([], 0), (None, 0)])
def test_every_token_is_rotated_however_many_have_slots(slots, stored):
    slots = None if slots is None else indices(list(slots))
    assert len(run(inputs(1, 8), *caches(3, 4), slots, paged=True)[1]) == stored


@pytest.mark.parametrize("scales", [[0.004], [0.5, 300.0]], ids=["per tensor", "per head"])
def test_an_fp8_cache_scales_and_saturates(scales):
    if DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8")
    (k_cache, v_cache), scale = caches(1, 16, FP8), torch.tensor(scales, device=DEVICE)
    slots = indices(range(16))
    k, _ = run(inputs(16), k_cache, v_cache, slots, paged=True, k_scale=scale, v_scale=2 * scale)
    expected = (k.float() / scale[:, None]).clamp(-448, 448).to(FP8)
    assert torch.equal(k_cache[0].transpose(0, 1).float(), expected.float())


def test_partial_rotation_a_narrower_v_and_no_returned_k():
    q, k, v, cos, sin = inputs(2, 3)
    k_cache, v_cache = caches(2, 4)
    options = {"rotary_dim": 16, "interleaved": True, "return_k": False}
    k, written = run(
        (q, k, v[..., :20], cos, sin), k_cache, v_cache[..., :20], indices(1), **options
    )
    assert k.numel() == 0 and len(written) == 6
    assert (v_cache[..., 20:] == SENTINEL).all()


def test_a_slot_beyond_32_bits():
    k_cache, v_cache = far_apart(3, 256).fill_(SENTINEL).unflatten(1, (2, 2, 2, 32)).unbind(1)
    assert run(inputs(1), k_cache, v_cache, indices([5]), paged=True)[1] == [[2, 1]]


@pytest.mark.skipif(DEVICE == "cuda", reason="an assertion on the device ends the process")
@pytest.mark.parametrize(
    ("slots", "positions"), [(6, [0, 1, 2]), ([0, -9, 1], [0, 1, 2]), (0, [0, 3, 2]), (0, [-4] * 3)]
)
def test_check_indices_fails_outside_the_cache_or_the_table(slots, positions):
    arguments = *inputs(2, 3), *caches(2, 8), indices(slots), indices(positions)
    with pytest.raises(IndexError, match="out of bounds"):
        RopeKVCache.bind(*arguments, check_indices=True).reference()
    with pytest.raises(Exception, match="out of bounds"):
        torch.ops.fusion.rope_kv_cache(*arguments, check_indices=True)


@pytest.mark.parametrize(("slots", "paged"), [(5, False), ([-8, 7], False), ([3, -1, 99], True)])
def test_check_indices_takes_what_indexing_takes_and_padding(slots, paged):
    options = {"positions": indices([-3, 2, 0]), "paged": paged, "check_indices": True}
    assert run(inputs(2, 3), *caches(2, 8), indices(slots), **options)[1]


def test_inverse_negates_sin():
    q, k, v, cos, sin = inputs(2, 3)
    turned, _ = run((q, k, v, cos, sin), *caches(2, 8), indices(1), inverse=True)
    assert torch.equal(turned, torch.ops.fusion.qk_norm_rope(q, k, cos, -sin)[1])
