import itertools
from functools import partial
from unittest import mock

import pytest
import torch
import transformers as hf

from fusion_kernels.sampling import sample as module
from fusion_kernels.sampling.sample import Sample, SampleConfig
from tests.harness import DEVICE, indices, randn
from tests.kernels.helpers import DTYPES, far_apart

pytestmark = [pytest.mark.slow]
sample = torch.ops.fusion.sample


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(module, "sample_config", lambda width: SampleConfig(block=128, num_warps=4))


def settings(**values):
    return {name: torch.tensor(x, device=DEVICE) for name, x in values.items() if x is not None}


def warped(scores, top_k=None, top_p=None, min_p=0.0, temperature=1.0):
    """By transformers' processors, with a stable sort. Otherwise any of those that tie may go."""
    warpers = [hf.TemperatureLogitsWarper(temperature)]
    warpers += [hf.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [hf.TopPLogitsWarper(top_p)] if top_p is not None else []
    warpers += [hf.MinPLogitsWarper(min_p)]
    with mock.patch("torch.sort", partial(torch.sort, stable=True)):
        return hf.LogitsProcessorList(warpers)(None, scores.cpu()).to(DEVICE)


def awkward_scores(width=300):
    scores = 2 * torch.randn(8, width, device=DEVICE)
    scores[1] = scores[1].round()  # Ties everywhere, among them 0 and -0.
    scores[2] = scores[2].bfloat16()
    scores[3] = -4.5
    scores[4, 3:] = -torch.inf
    scores[5] -= 100
    scores[6, ::2] = torch.finfo(torch.float32).min
    scores[7, -1] = 6e4
    return scores


def assert_same_cut(logits, **options):
    """Noise that favours the worst token that stays, and the best that goes still more."""
    call = Sample(logits, logits, **options)
    (weights, _), order = call.weights(), call.scores().sort(stable=True).indices
    goes = (weights.gather(1, order) == 0).sum(-1, keepdim=True)
    worst, noise = order.gather(1, goes), torch.full_like(weights, torch.inf)
    noise.scatter_(1, order.gather(1, (goes - 1).clamp(min=0)), 1e-20).scatter_(1, worst, 1.0)
    tokens, is_valid = sample(logits, noise, **options)
    assert tokens.tolist() == worst[:, 0].tolist() and is_valid.all()


@pytest.mark.parametrize("top_k", [None, 1, 7, 299, 5000])
@pytest.mark.parametrize(("top_p", "min_p"), [(None, 0.0), (0.0, 0.0), (0.613, 0.0), (0.937, 0.04)])
def test_the_reference_cuts_what_transformers_does(top_k, top_p, min_p):
    scores, options = awkward_scores(2500), {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    weights, _ = Sample(scores, scores, **settings(**options, temperature=2.0)).weights()
    expected = warped(scores, **options, temperature=2.0).softmax(-1)
    assert torch.equal(weights > 0, expected > 0)
    torch.testing.assert_close(weights / weights.sum(-1, keepdim=True), expected)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {"top_k": [9, 40, 1, 7, 20, 5000, 299, 0], "top_p": 0.871}),
        pytest.param(torch.float16, {"top_p": 0.613, "temperature": 0.7}, marks=pytest.mark.newest),
        pytest.param(torch.float32, {"top_k": 70, "min_p": 0.01}, marks=pytest.mark.oldest),
    ],
    ids=str,
)
def test_the_kernels_cut_what_the_reference_does(dtype, options):
    for is_small in {False, "top_k" in options}:
        assert_same_cut(awkward_scores(250).to(dtype), **settings(**options), small_top_k=is_small)


@pytest.mark.newest
def test_a_top_p_of_zero_keeps_one_token_however_the_sums_round():
    assert_same_cut(randn(8, 60, scale=3), **settings(top_p=0.0))


@pytest.mark.oldest
def test_penalised_scores_that_lie_closer_than_the_dtypes_are_told_apart():
    """Every bfloat16 from 3.5 to 4.5 comes seen and unseen, and half of the rows are negative."""
    steps = torch.arange(3.5, 4.5, 2**-6, device=DEVICE).bfloat16().unique()
    logits = steps.repeat(2) * indices([[1], [-1]] * 4)
    seen = (torch.arange(logits.shape[1], device=DEVICE) < len(steps)).expand(8, -1)
    penalty = [0.9, 1.1, 1.0001, 1.0001, 0.9, 1.1, 1.03, 0.97]
    assert_same_cut(logits, seen=seen, **settings(penalty=penalty, top_k=[*range(19, 75, 7)]))


@pytest.mark.oldest
@pytest.mark.usefixtures("small_blocks")
def test_seeds_a_penalty_and_bans_give_the_references_tokens():
    logits, options = randn(2, 200), settings(temperature=[1.5, -0.8], penalty=[1.7, 0.6], step=3)
    options |= {"seen": randn(2, 200) > 0, "seeds": torch.randint(2**32, (2, 2), device=DEVICE)}
    banning = settings(temperature=[1.5, torch.inf])
    banning["earliest"] = torch.randint(8, (200,), device=DEVICE)
    greedy, few = {"seeds": None, "temperature": None}, {**settings(top_k=9), "small_top_k": True}
    for changes in (settings(top_p=0.8), banning, banning | few, banning | greedy):
        expected = Sample(logits, **options | changes).reference()
        torch.testing.assert_close(sample(logits, **options | changes), expected)
        assert "earliest" not in changes or changes["earliest"][expected[0]].max() <= 3


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("dtype", DTYPES)
def test_without_noise_it_is_argmax(dtype):
    scores = torch.cat([awkward_scores(), torch.zeros(4, 300, device=DEVICE)]).to(dtype)
    scores[8], scores[9, [150, 290]], scores[10, :4] = -torch.inf, torch.inf, -0.0
    scores[11, 2], scores[11, 170], scores[11, 280] = torch.inf, -torch.nan, torch.nan
    tokens, is_valid = sample(scores)
    assert torch.equal(tokens, scores.argmax(-1)) and is_valid.all()


@pytest.mark.oldest
def test_rows_that_cannot_be_drawn_from():
    logits, noise = randn(4, 70), randn(4, 70).abs()
    logits[1], logits[2, 9], logits[3, 9] = -torch.inf, torch.inf, torch.nan
    for options in ({}, cuts := settings(top_k=3, top_p=0.5), cuts | {"small_top_k": True}):
        found = sample(logits, noise, **options)
        torch.testing.assert_close(found, Sample(logits, noise, **options).reference())
        assert found[0].tolist()[1:] == [0] * 3 and found[1].tolist() == [True] + [False] * 3
    sample(logits[:1], noise[:1], check_rows=True)
    if DEVICE == "cpu":  # On a GPU it ends the process's use of it.
        with pytest.raises(Exception, match="cannot sample"):
            sample(logits, noise, check_rows=True)


@pytest.mark.oldest
def test_strided_operands():
    for logits in (far_apart(3, 50), randn(50, 3).T):
        noise, options = randn(50, 3).abs().T, {"top_k": indices([2, 0, 9, 0, 30, 0])[::2]}
        expected = Sample(logits, noise, **options).reference()
        torch.testing.assert_close(sample(logits, noise, **options), expected)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"top_k": 3}, "top_k needs noise or seeds"),
        ({"seeds": [[1, 2]]}, r"seeds must have shape \[2, 2\]"),
        ({"seeds": [[1, 2]] * 2, "top_k": 0.5}, "top_k must be int32 or int64"),
        ({"penalty": 1.2}, "seen and penalty go together"),
        ({"earliest": [0] * 8}, "earliest needs step"),
    ],
)
def test_bad_arguments(given, message):
    with pytest.raises(ValueError, match=message):
        sample(randn(2, 8), **settings(**given))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_whole_vocabulary(dtype):
    logits, seeds = awkward_scores(151936).to(dtype), torch.randint(2**32, (8, 2), device=DEVICE)
    assert torch.equal(sample(logits)[0], logits.argmax(-1))
    cuts = (1, 0.9), (20, 0.8), (50, 0.0), (3000, 0.57), (200000, 0.313)
    for (top_k, top_p), is_small in itertools.product(cuts, (True, False)):
        options = settings(top_k=top_k, top_p=top_p, temperature=0.7, min_p=1e-4)
        options["small_top_k"] = is_small
        assert_same_cut(logits, **options)
        expected = Sample(logits, seeds=seeds, **options).reference()
        torch.testing.assert_close(sample(logits, seeds=seeds, **options), expected)
