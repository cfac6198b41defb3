"""The loop against transformers' own, in float32."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache, StaticCache

from fusion_passes.generate.cuda import Mailbox
from fusion_passes.generate.program import Program
from tests.families import VOCABULARY, tiny_model
from tests.generate.cases import (
    CACHE,
    KINDS,
    Streamer,
    accelerated,
    assert_same_cache,
    assert_same_tokens,
    early_ends,
    model_of,
    prompts,
    reasons,
    vision_model,
)
from tests.harness import DEVICE

pytestmark = pytest.mark.usefixtures("untraced")
slow = pytest.mark.slow


@pytest.fixture
def pair():
    model = model_of()
    return model, accelerated(model)


def test_end_tokens_and_least_lengths(pair):
    inputs = prompts()
    ends = early_ends(pair[0], inputs)
    short = assert_same_tokens(*pair, inputs, eos_token_id=ends, pad_token_id=1)
    assert short.shape[1] <= 17 and short[:, -1].tolist().count(1) == 1
    for least in ({"min_new_tokens": 4}, {"min_new_tokens": 3}, {"min_length": 19}):
        assert_same_tokens(*pair, inputs, eos_token_id=ends, **least)
    at_once = early_ends(pair[0], inputs, (0, 0))
    assert assert_same_tokens(*pair, inputs, eos_token_id=at_once).shape[1] == 8


@slow
def test_other_ways_to_call(pair):
    inputs = prompts()
    for count in (2, 1, 9, 10, 11, 70):  # The buffers grow at the tenth.
        assert_same_tokens(*pair, inputs, max_new_tokens=count)
    assert_same_tokens(*pair, inputs, max_new_tokens=None, max_length=12)
    assert_same_tokens(*pair, {"inputs": prompts(1, batch=1)["input_ids"]})
    assert_same_tokens(*pair, inputs, cache_implementation="static")
    assert_same_tokens(*pair, inputs, prefill_chunk_size=4)
    assert_same_tokens(*pair, inputs, position_ids=torch.arange(5, 19, device=DEVICE).view(2, 7))
    embeddings = pair[0].get_input_embeddings()(inputs.pop("input_ids"))
    assert_same_tokens(*pair, inputs | {"inputs_embeds": embeddings})
    assert_same_tokens(*pair, {"inputs_embeds": embeddings}, repetition_penalty=1.5)


@slow
@pytest.mark.parametrize("penalty", [0.7, 1.8])
def test_the_repetition_penalty(pair, penalty):
    inputs = prompts()
    plain = pair[0].generate(**inputs, max_new_tokens=40)
    inputs["input_ids"][0, :3] = plain[0, 7:10]  # Releases differ in whether padding counts.
    tokens = assert_same_tokens(*pair, inputs, repetition_penalty=penalty, max_new_tokens=40)
    assert tokens[:, 7:].tolist() != plain[:, 7:].tolist()


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_cache_is_left_as_by_the_stock_loop_and_serves_another_turn(kind):
    model, inputs = model_of(kind), prompts(9)
    fast, options = accelerated(model), {"max_new_tokens": 12, "return_dict_in_generate": True}
    for ends in (early_ends(model, inputs, (0, 0)), early_ends(model, inputs), None):
        ours, theirs = (m.generate(**inputs, **options, eos_token_id=ends) for m in (fast, model))
        assert ours.keys() == theirs.keys()
        assert ours.sequences.tolist() == theirs.sequences.tolist()
        assert (ours.sequences.shape[1] < 21) == bool(ends)
        assert_same_cache(ours[CACHE], theirs[CACHE])
    if kind != "recurrent":  # transformers cannot continue that one under a mask.
        ids = torch.cat([ours.sequences, prompts(4)["input_ids"][:, 3:]], 1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 13), value=1)
        later = [
            m.generate(ids, attention_mask=mask, max_new_tokens=12, **{CACHE: out[CACHE]}).tolist()
            for m, out in ((fast, ours), (model, theirs))
        ]
        assert later[0] == later[1]
        assert_same_cache(ours[CACHE], theirs[CACHE])
    assert not reasons(fast)


@slow
@pytest.mark.parametrize("kind", ["mixed windows", "hybrid"])
def test_a_static_cache_of_the_callers(kind):
    model, inputs = model_of(kind), prompts(4)
    fast, ends = accelerated(model), early_ends(model, inputs)
    caches = [StaticCache(model.config, max_cache_len=30) for _ in range(2)]
    options = {"max_new_tokens": 20, "eos_token_id": ends}
    ours = fast.generate(**inputs, **options, **{CACHE: caches[0]})
    theirs = model.generate(**inputs, **options, **{CACHE: caches[1]}, disable_compile=True)
    assert ours.tolist() == theirs.tolist() and not reasons(fast)
    assert_same_cache(*caches)


@slow
def test_a_cache_without_layers_under_a_sliding_window():
    model, inputs, caches = model_of("sliding"), prompts(), [DynamicCache(), DynamicCache()]
    fast = accelerated(model)
    ours, theirs = (
        each.generate(**inputs, max_new_tokens=20, **{CACHE: cache}).tolist()
        for each, cache in zip((fast, model), caches, strict=True)
    )
    assert ours == theirs and not reasons(fast)
    assert_same_cache(*caches)


@slow
def test_a_vision_language_model():
    model, inputs = vision_model()
    fast = accelerated(model)
    first = assert_same_tokens(model, fast, inputs)
    inputs["pixel_values"] = -inputs["pixel_values"]
    assert assert_same_tokens(model, fast, inputs).tolist() != first.tolist()
    assert_same_tokens(model, fast, prompts())


@slow
def test_a_step_past_the_end_stays_inside_the_models_tables():
    model = tiny_model("gpt2", 1, torch.float32, n_positions=8, n_embd=64, n_head=4)
    inputs = prompts(6, batch=1)
    inputs["input_ids"][0] = torch.arange(1, 7)
    options = {"repetition_penalty": 9.0, "pad_token_id": VOCABULARY + 5}
    end = int(model.generate(**inputs, **options, max_new_tokens=3)[0, -1])
    tokens = assert_same_tokens(model, accelerated(model), inputs, eos_token_id=end, **options)
    assert tokens.shape[1] == 9


def test_a_streamer_gets_what_it_gets_from_the_stock_loop(pair):
    inputs = prompts()
    for ends in (None, early_ends(pair[0], inputs)):
        streamers = Streamer(), Streamer()
        for model, streamer in zip(pair, streamers, strict=True):
            model.generate(**inputs, max_new_tokens=12, eos_token_id=ends, streamer=streamer)
        assert streamers[0].received == streamers[1].received
    assert not reasons(pair[1])


def test_a_step_is_queued_before_the_previous_token_is_read(pair, monkeypatch):
    inputs, events = prompts(), []
    ends = early_ends(pair[0], inputs)
    pair[1].generate(**inputs, max_new_tokens=2)
    for owner, name in ((Program, "run"), (Mailbox, "read")):

        def spy(self, name=name, method=getattr(owner, name)):  # noqa: B008
            events.append(name)
            return method(self)

        monkeypatch.setattr(owner, name, spy)
    pair[1].generate(**inputs, max_new_tokens=4)
    assert events == ["run", "read"] * 3 + ["read"]
    events.clear()
    tokens = pair[1].generate(**inputs, max_new_tokens=20, eos_token_id=ends)
    assert events == ["run", "read"] * (tokens.shape[1] - 7)


@slow
def test_nan_in_one_call_does_not_reach_the_next(pair):
    embeddings = torch.full((2, 12, 64), torch.nan, device=DEVICE)
    pair[1].generate(inputs_embeds=embeddings, max_new_tokens=4)
    assert_same_tokens(*pair, prompts())


@slow
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_exception_leaves_the_model_usable(error, monkeypatch):
    def fail(count=5):
        if count == 5:
            raise error

    model, inputs = model_of("hybrid"), prompts()
    fast = accelerated(model)
    with pytest.raises(error):
        fast.generate(**inputs, max_new_tokens=20, streamer=Streamer(fail))
    assert_same_tokens(model, fast, inputs)
    with monkeypatch.context() as patch, pytest.raises(error):  # Halfway through growing.
        patch.setattr("fusion_passes.generate.step.with_any_length", lambda *args: fail())
        fast.generate(**inputs, max_new_tokens=40)
    assert_same_tokens(model, fast, inputs, max_new_tokens=40)


@slow
def test_threads_take_turns(pair):
    jobs, together = [prompts(5 + n, batch=1 + n % 2) for n in range(4)], threading.Barrier(4)

    def run(inputs):
        together.wait()
        return pair[1].generate(**inputs, max_new_tokens=30).tolist()

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, jobs))
    assert results == [pair[0].generate(**inputs, max_new_tokens=30).tolist() for inputs in jobs]
    assert not reasons(pair[1])


@slow
def test_a_streamer_may_generate_too(pair):
    inputs, other, inner = prompts(), prompts(), []

    def on_token(count):
        if count == 3:
            inner.append(pair[1].generate(**other, max_new_tokens=5).tolist())

    outer = pair[1].generate(**inputs, max_new_tokens=9, streamer=Streamer(on_token))
    assert outer.tolist() == pair[0].generate(**inputs, max_new_tokens=9).tolist()
    assert inner == [pair[0].generate(**other, max_new_tokens=5).tolist()]
    assert "from within generate()" in reasons(pair[1])[0]


@slow
@pytest.mark.newest
def test_memory_is_steady_over_a_thousand_calls():
    fast = accelerated(model_of(num_hidden_layers=1))

    def after(calls):
        for index in range(calls):
            options = {"no_repeat_ngram_size": 2} if index % 10 == 5 else {}
            fast.generate(**prompts(4 + index % 20, 1 + index % 2), max_new_tokens=2, **options)
        gc.collect()
        objects = gc.get_objects()
        return len(objects), sum(x.nbytes for x in objects if type(x) is torch.Tensor)

    (objects, size), (more_objects, later_size) = after(40), after(1000)
    assert later_size == size and more_objects - objects < 100
    assert len(reasons(fast)) == 1
