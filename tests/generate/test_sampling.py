import math

import pytest
import torch

from fusion_passes import Pipeline
from fusion_passes.generate.chooser import Chooser, Form
from fusion_passes.generate.settings import Settings
from tests.generate.cases import accelerated, assert_same_tokens, model_of, prompts, reasons
from tests.harness import DEVICE, indices
from tests.kernels.test_sample import warped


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


def chosen(logits, steps=1, **options):
    """By the kernels on a GPU. The interpreter is too slow, so the CPU runs their reference."""
    settings, chooser = Settings(True, None, **options), Chooser(*logits.shape, logits.device)
    chooser.load(settings, logits.new_zeros(len(logits), 0).long())
    chooser.seed()
    form = Form.of(settings, logits, Pipeline(force=logits.is_cuda))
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
    tokens = chosen(scores, 12)[0].flatten()
    classes = torch.where(tokens == 0, 4, tokens // 2000)
    assert_frequencies(classes, torch.tensor([0.125] * 4 + [0.5], device=DEVICE))


@pytest.mark.parametrize("value", [-torch.inf, torch.inf, torch.nan])
def test_a_row_that_cannot_be_sampled_is_flagged_and_gives_a_token_in_range(value):
    logits = torch.randn(2, 70, device=DEVICE)
    for options in ({}, {"top_p": 0.5}, {"top_k": 3, "top_p": 0.5}):
        assert not chosen(logits, **options)[1].results[0, -1]
        tokens, chooser = chosen(logits.index_fill(0, indices(1), value), **options)
        assert chooser.results[0, -1] and tokens.min() >= 0 and tokens.max() < 70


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
