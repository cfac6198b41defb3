import pytest
import torch
import transformers as hf

import fusion_passes
from fusion_passes.testing import RecordingBackend, assert_counts
from tests.harness import DEVICE, randn

pytestmark = pytest.mark.slow
SAMPLE = torch.ops.fusion.sample.default
PENALTY, TEMPERATURE = hf.RepetitionPenaltyLogitsProcessor(1.3), hf.TemperatureLogitsWarper(0.7)
TOP_K, TOP_P, MIN_P = hf.TopKLogitsWarper(20), hf.TopPLogitsWarper(0.8), hf.MinPLogitsWarper(0.1)


def by_transformers(*processors):
    def choose(logits):
        scores, ids = logits[:, -1].float(), logits[:, 0].argmin(-1, keepdim=True)
        for each in processors:
            scores = each(ids, scores)
        return torch.multinomial(scores.softmax(-1), 1).squeeze(1)

    return choose


def by_a_race(logits):
    scores = logits[0, -1].float() / logits[0, 0, 0].float().abs()
    least = scores.topk(9).values.select(-1, -1).unsqueeze(-1)
    chances = torch.where(scores < least, -torch.inf, scores).softmax(-1)
    return (chances / logits[0, 0].float().abs()).argmax(-1, keepdim=True).int()


def by_assignment(logits):
    scores = logits[:, -1].float() / (logits[:, 0, :1].float().abs() + 1)
    scores[scores < scores.topk(9).values[:, -1:]] = -torch.inf
    return scores.softmax(-1).multinomial(1)


def run(function, *shapes, backend=None, **options):
    """The same seed gives the tokens of the uncompiled function."""
    backend = backend or RecordingBackend(["sampling"])
    compiled = torch.compile(function, backend=backend, fullgraph=True, **options)
    for seed, shape in enumerate(shapes or [(2, 2, 200)]):
        logits, results = randn(*shape, dtype=torch.float32), []
        for each in (function, compiled):
            torch.manual_seed(seed)
            results.append(each(logits))
        torch.testing.assert_close(*results)
    return backend


@pytest.mark.parametrize(
    ("function", "absorbed"),
    [
        (
            by_transformers(PENALTY, TEMPERATURE, TOP_K, TOP_P, MIN_P),
            "temperature top_k top_p min_p",
        ),
        (by_transformers(TEMPERATURE), "temperature"),
        (by_transformers(hf.TopKLogitsWarper(999)), "top_k"),
        (by_transformers(hf.TopKLogitsWarper(1)), "top_k"),
        (by_transformers(TEMPERATURE, MIN_P), "temperature min_p"),
        (by_a_race, "temperature top_k"),
        (by_assignment, "temperature top_k"),
    ],
)
def test_the_steps_become_one_op(function, absorbed):
    backend = run(function)
    assert_counts(backend, sampling=1)
    (call,) = backend.calls(SAMPLE)
    assert call.kwargs.keys() - {"noise", "check_rows", "small_top_k"} == set(absorbed.split())
    assert call.kwargs.get("check_rows", False) == (function is not by_a_race)
    assert not any(op in backend.after[0].code for op in ("sort", "topk", "multinomial", "exp."))


def test_an_argmax_over_a_vocabulary():
    def function(x):
        taken = x.argmax(-1), x[:, -1].max(-1, keepdim=True).indices, x[0, 0].argmax()
        return (
            taken,
            x.argmax(),
            x.argmax(0),
            x[..., :64].argmax(-1),
            (-x).max(-1),
            x.int().argmax(-1),
        )

    assert_counts(run(function, (2, 1, 8200)), sampling=3)


def test_an_operand_is_stored_only_for_few_rows():
    def function(x):
        return (2 * x).argmax(-1), (3 * x[:2]).argmax(-1)

    backend = RecordingBackend(["sampling"], force=False, card="H100")
    assert_counts(run(function, (17, 8192), backend=backend), sampling=1)
    assert "not storing its operand" in str(backend.report)


def keeping_scores(logits):
    scores = TOP_K(None, logits[0])
    return scores.softmax(-1).multinomial(1), scores


def not_the_last_of_the_top(logits):
    least = logits[0].topk(9).values[:, 3, None]
    return logits[0].masked_fill(logits[0] < least, -torch.inf).softmax(-1).multinomial(1)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (keeping_scores, "have a second consumer"),
        (not_the_last_of_the_top, "aten.topk is not part of"),
        (by_transformers(TOP_P, TOP_K), "aten.sort is not part of"),
        (by_transformers(hf.TopKLogitsWarper(5, filter_value=-1.0)), "aten.topk is not part of"),
        (by_transformers(hf.TopPLogitsWarper(0.1, min_tokens_to_keep=3)), "aten.sort is not part"),
        (by_transformers(hf.MinPLogitsWarper(0.9, min_tokens_to_keep=3)), "aten.topk is not part"),
    ],
)
def test_near_misses(function, reason):
    backend = run(function)
    assert not backend.report.counts and reason in str(backend.report)


@pytest.mark.oldest
def test_a_symbolic_vocabulary_is_reported():
    backend = run(by_transformers(TOP_K), dynamic=True)
    assert backend.reasons == {("sampling", "the size of the vocabulary is symbolic")}


@pytest.mark.newest
def test_through_inductor_with_any_batch_and_a_temperature_that_changes():
    def function(logits, temperature):
        return TOP_K(None, logits / temperature).softmax(-1).multinomial(1)

    backend = fusion_passes.backend(["sampling"], force=True, strict=True)
    compiled = torch.compile(function, backend=backend, dynamic=True)
    for rows, temperature in ((2, 0.5), (3, 1.9)):
        logits, results = torch.randn(rows, 100, device=DEVICE), []
        torch._dynamo.mark_static(logits, 1)
        for each in (function, compiled):
            torch.manual_seed(rows)
            results.append(each(logits, temperature).tolist())
        assert results[0] == results[1]
    assert backend.report.counts == {"sampling": 1}
