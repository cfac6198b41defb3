import math
from functools import partial
from unittest import mock

import pytest
import torch
import transformers as hf

from fusion_passes.generate.chooser import Chooser, Form
from fusion_passes.generate.sampling import cut, draw, first_largest
from fusion_passes.generate.settings import Settings
from tests.generate.cases import accelerated, assert_same_tokens, model_of, prompts, reasons
from tests.harness import DEVICE


def tensor(value):
    return None if value is None else torch.tensor(value, device=DEVICE)


def warped(scores, top_k=None, top_p=None, min_p=0.0, temperature=1.0):
    """By transformers' processors, with a stable sort. Otherwise any of those that tie may go."""
    warpers = [hf.TemperatureLogitsWarper(temperature)]
    warpers += [hf.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [hf.TopPLogitsWarper(top_p)] if top_p is not None else []
    warpers += [hf.MinPLogitsWarper(min_p)]
    with mock.patch("torch.sort", partial(torch.sort, stable=True)):
        return hf.LogitsProcessorList(warpers)(None, scores.cpu()).to(DEVICE)


def assert_frequencies(tokens, probabilities):
    """Pearson's test at about one in a million, with the rare tokens as one class."""
    counts, expected = tokens.bincount(minlength=len(probabilities)), probabilities * len(tokens)
    assert not counts[probabilities == 0].any()
    is_rare = expected < 5
    counts, expected = (
        torch.cat([x[~is_rare], x[is_rare].sum()[None]]) for x in (counts, expected)
    )
    statistic = ((counts - expected) ** 2 / expected.clamp(min=5)).sum()
    freedom = len(counts) - 1
    assert statistic < freedom * (1 - 2 / (9 * freedom) + 4.75 * math.sqrt(2 / (9 * freedom))) ** 3


def awkward_scores():
    scores = 2 * torch.randn(8, 300, device=DEVICE)
    scores[1] = scores[1].round()  # Ties everywhere, among them 0 and -0.
    scores[2] = scores[2].bfloat16()
    scores[3] = -4.5
    scores[4, 3:] = -torch.inf
    scores[5] -= 100
    scores[6, ::2] = torch.finfo(torch.float32).min
    scores[7, 299] = 1e30
    return scores


@pytest.mark.parametrize("top_k", [None, 1, 7, 64, 299])
@pytest.mark.parametrize(("top_p", "min_p"), [(None, 0.0), (0.0, 0.0), (0.613, 0.0), (0.937, 0.04)])
def test_the_same_tokens_are_cut_as_by_transformers(top_k, top_p, min_p):
    scores = awkward_scores()
    expected = warped(scores, top_k, top_p, min_p)
    for candidates in {0, max(top_k or 0, 64)}:
        ours = cut(scores, tensor(top_k), tensor(top_p), tensor(min_p), candidates)
        assert torch.equal(ours, expected)


def test_the_first_largest_is_argmax():
    scores = torch.cat([awkward_scores(), torch.zeros(4, 300, device=DEVICE)])
    scores[8], scores[9, [5, 9]], scores[10, :4] = -torch.inf, torch.inf, -0.0
    scores[11, 2], scores[11, 7], scores[11, 8] = torch.inf, -torch.nan, torch.nan
    assert torch.equal(first_largest(scores), scores.argmax(-1))


def chosen(logits, steps=1, **options):
    settings, chooser = Settings(True, None, **options), Chooser(*logits.shape, logits.device)
    chooser.load(settings, logits.new_zeros(len(logits), 0).long())
    chooser.seed()
    form = Form.of(settings, logits.shape[1])
    return torch.stack([chooser.choose(logits, form)[0] for _ in range(steps)]), chooser


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6, "top_k": 9},
        {"temperature": 1.7, "top_p": 0.83},
        {"top_k": 5000, "min_p": 0.1},
        {"temperature": 0.8, "top_k": 20, "top_p": 0.91, "min_p": 0.02},
    ],
    ids=str,
)
def test_frequencies_are_those_of_transformers_processors(options):
    logits = (3 * torch.randn(1, 70, device=DEVICE)).round() / 2
    tokens, _ = chosen(logits.expand(500, -1), 40, **options)
    assert_frequencies(tokens.flatten(), warped(logits, **options).softmax(-1)[0])


@pytest.mark.slow
def test_draws_are_independent_between_steps_and_between_rows():
    tokens, _ = chosen(torch.zeros(200, 8, device=DEVICE), 200)
    even = torch.full((64,), 1 / 64, device=DEVICE)
    assert_frequencies((8 * tokens[::2] + tokens[1::2]).flatten(), even)
    assert_frequencies((8 * tokens[:, ::2] + tokens[:, 1::2]).flatten(), even)


@pytest.mark.slow
def test_a_long_tail_gets_its_share():
    """One token has half the probability, and 7,999 share the rest."""
    scores = torch.zeros(100, 8000, device=DEVICE)
    scores[:, 0] = math.log(7999)
    seeds = torch.randint(2**32, (100, 2), device=DEVICE)
    tokens = torch.cat([draw(scores, seeds, tensor(step)) for step in range(12)])
    classes = torch.where(tokens == 0, 4, tokens // 2000)
    assert_frequencies(classes, tensor([0.125] * 4 + [0.5]))


@pytest.mark.parametrize("value", [-torch.inf, torch.inf, torch.nan])
def test_a_row_that_cannot_be_sampled_is_flagged_and_gives_a_token_in_range(value):
    logits = torch.randn(2, 70, device=DEVICE)
    for options in ({}, {"top_p": 0.5}, {"top_k": 3, "top_p": 0.5}):
        assert not chosen(logits, **options)[1].result[-1]
        tokens, chooser = chosen(logits.index_fill(0, tensor(1), value), **options)
        assert chooser.result[-1] and tokens.min() >= 0 and tokens.max() < 70


@pytest.mark.slow
@pytest.mark.usefixtures("untraced")
class TestThroughGenerate:
    def test_a_seed_gives_the_same_tokens_from_the_first_call_on(self):
        fast, inputs = accelerated(model_of()), prompts()

        def sample(seed, count=20):
            torch.manual_seed(seed)
            options = {"max_new_tokens": count, "num_return_sequences": 2, "top_p": 0.9}
            return fast.generate(**inputs, do_sample=True, **options)[:, :27].tolist()

        first = sample(1)
        assert sample(2) != first == sample(1) == sample(1, 40)
        assert first[0] != first[1] and not reasons(fast)

    def test_one_candidate_is_greedy(self):
        model = model_of()
        for options in ({"top_k": 1}, {"top_k": 0, "top_p": 0.0}, {"top_k": 999, "min_p": 1.0}):
            options |= {"do_sample": True, "repetition_penalty": 1.3, "temperature": 3.0}
            assert_same_tokens(model, accelerated(model), prompts(), **options)

    def test_the_second_tokens_frequencies_are_those_of_the_stock_loop(self):
        model, inputs = model_of(num_hidden_layers=1), prompts(3, batch=1)
        options = {"do_sample": True, "temperature": 1.4, "top_k": 8, "top_p": 0.9, "min_p": 0.1}
        options |= {"repetition_penalty": 1.5, "max_new_tokens": 2}
        stock = model.generate(
            **inputs, **options, num_return_sequences=300, output_scores=True,
            return_dict_in_generate=True,
        )  # fmt: skip
        second = {int(ids[-2]): x for ids, x in zip(stock.sequences, stock.scores[1], strict=True)}
        first = stock.scores[0][0].softmax(-1)
        expected = sum(first[token] * scores.softmax(-1) for token, scores in second.items())
        fast = accelerated(model)
        tokens = fast.generate(**inputs, **options, num_return_sequences=3000)
        assert_frequencies(tokens[:, -2], first)
        assert_frequencies(tokens[:, -1], expected)
        assert not reasons(fast)

    def test_scores_that_are_all_minus_infinity(self):
        model, inputs = model_of(), prompts()
        fast, options = accelerated(model), {"eos_token_id": [*range(96)], "min_new_tokens": 3}
        assert_same_tokens(model, fast, inputs, **options)
        with pytest.raises(RuntimeError, match="cannot sample"):
            fast.generate(**inputs, **options, do_sample=True, max_new_tokens=5)
        assert_same_tokens(model, fast, inputs)
