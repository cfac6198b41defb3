"""The step through Dynamo, the passes and Inductor, and as a CUDA graph."""

import gc
import weakref

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import RepetitionPenaltyLogitsProcessor

import fusion_passes
from fusion_passes.generate.chooser import Chooser, Form
from fusion_passes.generate.settings import Settings
from fusion_passes.testing import RecordingBackend
from tests.generate.cases import (
    CACHE,
    Streamer,
    accelerated,
    assert_same_cache,
    assert_same_tokens,
    count_graphs,
    early_ends,
    model_of,
    prompts,
    reasons,
    vision_model,
)
from tests.harness import DEVICE

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("few_slots")]
SAMPLED = {"do_sample": True, "top_k": 12, "top_p": 0.9, "repetition_penalty": 1.2}


def test_the_passes_fuse_the_step_and_other_lengths_compile_nothing(capsys):
    model = model_of(num_hidden_layers=1)
    fast = accelerated(model, ["all"])
    counters.clear()
    assert_same_tokens(model, fast, prompts(), max_new_tokens=3)
    assert "fusion-passes: compiling it" in capsys.readouterr().err
    with torch.compiler.set_stance("fail_on_recompile"), torch.inference_mode():
        assert_same_tokens(model, fast, prompts(13), max_new_tokens=6)
        assert_same_tokens(model, fast, prompts(40), min_new_tokens=2, eos_token_id=[*range(90)])
    assert "fusion-passes" not in capsys.readouterr().err
    assert counters["stats"]["unique_graphs"] == 1
    counts = fusion_passes.report_of(fast).counts
    assert counts["rope_kv_cache"] == counts["attention"] == counts["generate"] == 1


@pytest.mark.oldest
def test_inductor_and_the_kernels_sample_what_the_reference_does():
    logits, results = torch.randn(3, 3, 500, device=DEVICE).bfloat16(), []
    penalty, prompt = RepetitionPenaltyLogitsProcessor(1.3), prompts(batch=3)["input_ids"]
    settings = Settings(True, None, penalty=penalty, top_k=12, top_p=0.8, min_p=0.01)
    chooser, compiled = (
        Chooser(3, 500, logits.device),
        torch.compile(Chooser.choose, fullgraph=True),
    )
    chooser.seed()
    for choose, passes in ((Chooser.choose, []), (compiled, []), (Chooser.choose, ["sampling"])):
        form = Form.of(settings, logits[0], fusion_passes.Pipeline(passes, force=True))
        chooser.load(settings, prompt)
        results.append([choose(chooser, each, form)[0].tolist() for each in logits])
    assert results[0] == results[1] == results[2]


@pytest.mark.oldest
def test_other_sampling_values_compile_nothing_and_the_first_call_is_seeded_too():
    fast = accelerated(model_of(num_hidden_layers=1), ["sampling"])
    inputs = prompts(batch=1) | SAMPLED
    graphs, results = count_graphs(fast), []
    for changes in ({}, {"temperature": 2.0, "top_k": 90, "top_p": 0.99, "min_p": 0.01}, {}):
        torch.manual_seed(3)
        results.append(fast.generate(**inputs | changes, max_new_tokens=4).tolist())
    assert results[0] == results[2] != results[1] and not reasons(fast)
    (graph,) = graphs
    assert "sort" not in graph.code and fusion_passes.report_of(fast).counts["sampling"] == 1


@pytest.mark.parametrize(
    "kind", [pytest.param("mixed windows", marks=pytest.mark.oldest), "hybrid"]
)
def test_windows_and_states_are_one_graph_that_leaves_the_right_cache(kind):
    model, inputs = model_of(kind), prompts(9)
    fast = accelerated(model)
    graphs = count_graphs(fast)
    options = {"max_new_tokens": 40, "return_dict_in_generate": True}
    for ends in (early_ends(model, inputs), None):
        ours, theirs = (m.generate(**inputs, **options, eos_token_id=ends) for m in (fast, model))
        assert ours.sequences.tolist() == theirs.sequences.tolist()
        assert_same_cache(ours[CACHE], theirs[CACHE])
    assert len(graphs) == 1 and not reasons(fast)


def test_a_vision_language_models_step_is_one_graph():
    model, inputs = vision_model()
    fast = accelerated(model)
    graphs = count_graphs(fast)
    assert_same_tokens(model, fast, inputs)
    assert len(graphs) == 1


@pytest.mark.oldest
def test_a_quantised_model():
    model = model_of(num_hidden_layers=1)
    pytest.importorskip("tests.passes.torchao_configs", exc_type=ImportError).quantize(
        model, "int8 weights"
    )
    fast = accelerated(model)
    fast.generate.loop._backend = backend = RecordingBackend(["quant_matmul"])
    assert_same_tokens(model, fast, prompts(), max_new_tokens=6)
    assert backend.report.counts["quant_matmul"]


@pytest.mark.oldest
def test_new_weights_are_used_and_restore_frees_the_buffers():
    model, inputs = model_of(num_hidden_layers=1), prompts()
    fast = accelerated(model)
    graphs = count_graphs(fast)
    first = assert_same_tokens(model, fast, inputs, max_new_tokens=5)
    replaced = weakref.ref(fast.lm_head.weight)
    for each in (model, fast):
        each.lm_head.weight = torch.nn.Parameter(-each.lm_head.weight)
    gc.collect()
    assert replaced() is None
    assert assert_same_tokens(model, fast, inputs, max_new_tokens=5).tolist() != first.tolist()
    assert len(graphs) == 1
    keys = weakref.ref(fast.generate.loop._decoders[fast]._state.cache.layers[0].keys)
    weight = weakref.ref(fast.lm_head.weight)
    fusion_passes.restore(fast)
    gc.collect()
    assert keys() is None
    del fast, each
    gc.collect()
    assert weight() is None


@pytest.mark.oldest
@pytest.mark.parametrize("options", [{}, {"suppress_tokens": [3]}], ids=["ours", "stock"])
def test_a_weight_that_is_cast_in_place_compiles_again(options):
    fast, inputs = accelerated(model_of(num_hidden_layers=1)), prompts() | options
    graphs = count_graphs(fast)
    fast.generate(**inputs, max_new_tokens=3)
    fast.generate(**inputs, max_new_tokens=3)
    assert len(graphs) == 1
    fast.model.layers[0].post_attention_layernorm.half()
    fast.generate(**inputs, max_new_tokens=3)
    assert len(graphs) == 2
    if not options:
        fast.model.norm.half()
        with torch._dynamo.config.patch(recompile_limit=2):
            fast.generate(**inputs, max_new_tokens=3)
        assert "changed more often" in reasons(fast)[0]


class Counting(torch.nn.Module):
    """An output head whose result depends on how often it has run."""

    def __init__(self, head, how):
        super().__init__()
        self.head, self.how = head, how
        self.calls = 0 if how == "Python state" else head.weight.new_zeros(())

    def forward(self, x):
        if self.how == "state outside its cache":
            self.calls.add_(1)
        elif self.how == "Python state":
            self.calls += 1
        elif x.sum() > 0:
            x = -x
        return self.head(x + self.calls)


@pytest.mark.parametrize("reason", ["Python state", "state outside its cache", "one graph"])
def test_a_step_that_a_replay_would_not_repeat_takes_the_stock_loop(reason):
    model, inputs = model_of(num_hidden_layers=1), prompts() | {"max_new_tokens": 9}
    model.lm_head = Counting(model.lm_head, reason).eval()
    fast = accelerated(model)
    for _ in range(2):
        assert fast.generate(**inputs).tolist() == model.generate(**inputs).tolist()
    (given,) = reasons(fast)
    assert reason in given and fast.lm_head.calls == model.lm_head.calls


def test_weights_that_share_a_buffer_are_no_state():
    model, inputs = model_of(num_hidden_layers=1), prompts() | {"max_new_tokens": 9}
    mlp = model.model.layers[0].mlp
    both = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
    mlp.gate_proj.weight.data, mlp.up_proj.weight.data = both.chunk(2)
    fast = fusion_passes.accelerate(model, (), force=True)
    tokens = fast.generate(**inputs).tolist()
    assert not reasons(fast) and tokens == fusion_passes.restore(fast).generate(**inputs).tolist()


def test_the_stock_loop_gets_our_backend():
    model = model_of(num_hidden_layers=1)
    inputs = prompts() | {"max_new_tokens": 6, "no_repeat_ngram_size": 2}
    fast = accelerated(model)
    graphs = count_graphs(fast)
    assert fast.generate(**inputs).tolist() == model.generate(**inputs).tolist()
    assert len(graphs) == 1 and reasons(fast)[0].endswith("with our backend")


def test_the_stock_loop_runs_where_nothing_can_be_compiled():
    def fail(module, inputs, patches):
        raise RuntimeError("no C compiler")

    model = model_of(num_hidden_layers=1)
    inputs = prompts() | {"max_new_tokens": 6, "no_repeat_ngram_size": 2}
    fast = accelerated(model)
    fast.generate.loop._backend.compile = fail
    for _ in range(2):
        assert fast.generate(**inputs).tolist() == model.generate(**inputs).tolist()
    _, failure, later = reasons(fast)
    assert failure.endswith("no C compiler") and later.endswith("runs unchanged")


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, SAMPLED, SAMPLED | {"top_k": 0}], ids=str)
def test_each_token_is_one_replay_and_nothing_synchronises(options, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (replays.append(1), replay(g)))
    fast = fusion_passes.accelerate(model_of(head_dim=64).bfloat16())
    inputs = prompts(17) | options | {"max_new_tokens": 12}
    torch.manual_seed(1)
    first = fast.generate(**inputs)
    replays.clear()
    # The prefill is transformers', and the result has to be waited for.
    watch = Streamer(lambda n: torch.cuda.set_sync_debug_mode("error" if 0 < n < 12 else "default"))
    torch.manual_seed(1)
    try:
        second = fast.generate(**inputs, streamer=watch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(replays) == 11 and second.tolist() == first.tolist() and not reasons(fast)
    assert fusion_passes.report_of(fast).counts["rope_kv_cache"] == 2


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["full", "mixed windows", "hybrid", "latent"])
def test_replayed_graphs_give_the_stock_tokens_and_cache(kind):
    model, inputs = model_of(kind), prompts(9)
    fast = accelerated(model, ["all"])
    assert_same_tokens(model, fast, inputs, max_new_tokens=70)
    fast.generate(**inputs, max_new_tokens=5, no_repeat_ngram_size=2)  # Inductor's own graphs.
    options = {"eos_token_id": early_ends(model, inputs), "return_dict_in_generate": True}
    ours, theirs = (m.generate(**inputs, **options, max_new_tokens=20) for m in (fast, model))
    assert ours.sequences.tolist() == theirs.sequences.tolist() and len(reasons(fast)) == 1
    assert_same_cache(ours[CACHE], theirs[CACHE])


@pytest.mark.gpu
def test_the_gpus_memory_is_steady_while_graphs_come_and_go():
    fast = accelerated(model_of(), ["all"])

    def after(calls):
        for index in range(calls):
            fast.generate(**prompts(100 if index % 50 == 0 else 5), max_new_tokens=3)
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    assert after(100) == after(1000) and not reasons(fast)
