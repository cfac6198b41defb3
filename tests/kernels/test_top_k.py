import pytest
import torch

from fusion_kernels.mla.top_k import TopKPerRow
from tests.harness import DEVICE, indices, randn
from tests.kernels.helpers import DTYPES, far_apart

pytestmark = [pytest.mark.slow, pytest.mark.oldest]
top_k = torch.ops.fusion.top_k_per_row


def check(*args):
    result = top_k(*args)
    assert torch.equal(result, TopKPerRow.bind(*args).reference())
    return result


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("columns", "k"), [(9000, 2048), (300, 1), (70, 69)])
def test_it_finds_what_topk_finds(columns, k, dtype):
    scores = randn(2, columns, dtype=dtype)
    found = scores.gather(1, check(scores, k).long())
    assert torch.equal(found.sort(descending=True).values, scores.topk(k).values)


def test_each_row_has_its_range_and_short_ones_end_in_minus_one():
    scores = randn(6, 100, dtype=torch.float32)
    scores[0, :10] = scores[0, 60:] = float("nan")
    result = check(
        scores, 8, indices([10, 97, 50, 70, -5, 200]), indices([60, 500, 50, 20, 3, 300])
    )
    assert 0 <= result[0].min() <= result[0].max() < 50
    assert result[1:].tolist() == [[*range(n), *[-1] * (8 - n)] for n in (3, 0, 0, 3, 0)]
    check(scores, 8, None, indices([60, 9, 8, 7, 0, -1], torch.int32))


def test_ties_go_to_the_earliest():
    assert check(torch.zeros(1, 9000, device=DEVICE), 3).tolist() == [[0, 1, 2]]
    check(randn(2, 9000).round(), 2048)


def test_the_order_of_special_values():
    inf, nan = float("inf"), float("nan")
    scores = torch.tensor([[-inf, -0.0, 0.0, -1e-40, inf, -nan, 1e-40, -3.0]], device=DEVICE)
    order = [5, 4, 6, 1, 2, 3, 7, 0]
    for k in (1, 2, 4, 6, 7):
        assert top_k(scores, k).tolist() == [sorted(order[:k])]


def test_strided_scores():
    check(far_apart(3, 50), 5)
    check(randn(50, 3).T, 5, indices([1, 0, 2, 0, 3, 0])[::2])
