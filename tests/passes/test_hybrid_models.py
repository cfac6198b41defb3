"""Unmodified hybrid models from transformers: a prefill by the host, then our decodes."""

import inspect
import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from transformers import StaticCache

import fusion_passes
from fusion_passes.cli.models import Requests
from fusion_passes.testing import RecordingBackend
from fusion_passes.testing.accuracy import assert_accurate
from tests.families import VOCABULARY, in_float64, tiny_model
from tests.harness import DEVICE

pytestmark = pytest.mark.slow
PASS = ["linear_attention"]


def one_mixer(family):
    """A cache of transformers 5.17 needs an attention layer after it, to count the tokens."""
    return tiny_model(family, 1 if family == "mamba2" else 2)


def decodes(forward, model, ids):
    """The logits of the last three tokens, and the first layer's states after them."""
    names = inspect.signature(model.forward).parameters
    name = next(each for each in ("cache", "cache_params", "past_key_values") if each in names)
    cache = StaticCache(model.config, max_cache_len=ids.shape[1])
    model(ids[:, :-3], use_cache=True, **{name: cache})
    steps = [
        piece.clone(memory_format=torch.contiguous_format) for piece in ids[:, -3:].split(1, 1)
    ]
    logits = [forward(piece, use_cache=True, **{name: cache}).logits for piece in steps]
    first = cache.layers[0]
    return torch.cat(logits, 1), first.conv_states[0], first.recurrent_states[0]


def check(model, backend, batch):
    ids, exact = torch.randint(VOCABULARY, (batch, 9), device=DEVICE), in_float64(model)
    runs = ((torch.compile(model, backend=backend), model), (model, model), (exact, exact))
    for results in zip(*(decodes(*run, ids) for run in runs), strict=True):
        assert_accurate(*results, model.dtype)


@pytest.mark.parametrize(
    ("family", "batch"),
    [
        pytest.param("qwen3_5_text", 1, marks=pytest.mark.newest),
        pytest.param("qwen3_next", 2, marks=pytest.mark.newest),
        pytest.param("olmo_hybrid", 2, marks=pytest.mark.oldest),
        pytest.param("kimi_linear", 2, marks=pytest.mark.newest),
        pytest.param("mamba2", 1, marks=pytest.mark.oldest),
        ("nemotron_h", 2),
    ],
)
def test_a_layer_has_three_sites_and_nothing_left(family, batch):
    backend = RecordingBackend(PASS)
    check(one_mixer(family), backend, batch)
    assert backend.report.counts == {"linear_attention": 3} and not backend.report.skipped


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("qwen3_5_text", marks=pytest.mark.oldest),
        pytest.param("mamba2", marks=pytest.mark.newest),
    ],
)
def test_inductor_copies_no_state(family):
    model, backend = one_mixer(family), fusion_passes.backend(force=True, strict=True)
    _, (code, *_) = run_and_get_code(check, model, backend, 2)
    assert backend.report.counts["linear_attention"] == 3 and "gated_recurrence" in code
    made = re.findall(r"empty_strided_\w+\(\(([\d, ]+)\)", code)
    assert made and not {"2, 4, 16, 8", "2, 96, 4", "2, 8, 16, 8", "2, 160, 4"} & set(made)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param("qwen3_5_text", marks=pytest.mark.newest),
        pytest.param("mamba2", marks=pytest.mark.oldest),
    ],
)
def test_a_prefills_parts_are_named(family):
    model = one_mixer(family)
    ids = torch.randint(VOCABULARY, (1, 4), device=DEVICE)
    report = fusion_passes.explain(model, ids, use_cache=False)
    found = [skip.reason[:20] for skip in report.skipped if skip.pass_name == "linear_attention"]
    assert sorted(found) == ["a causal convolution", "a chunked scan over ", "alone it saves no la"]


def test_the_commands_decode_step_goes_on_from_its_prefill():
    model = tiny_model("mamba2", 1, torch.float32)
    ids, requests = torch.randint(VOCABULARY, (1, 6), device=DEVICE), Requests(model, 8)
    requests.step(model, ids[:, :-1])
    whole = model(ids, use_cache=False).logits[:, -1:]
    torch.testing.assert_close(requests.step(model, ids[:, -1:]), whole, rtol=1e-4, atol=1e-4)
