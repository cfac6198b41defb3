"""`accelerate()`, the callable, and the calls that are left to transformers' loop."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
import transformers as hf
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

import fusion_passes
from fusion_passes import DecodeLoop, Report, accelerate, report_of, restore
from tests.families import VOCABULARY, tiny_model
from tests.generate.cases import (
    CACHE,
    Streamer,
    accelerated,
    assert_same_cache,
    assert_same_tokens,
    model_of,
    prompts,
    reasons,
)
from tests.harness import DEVICE

pytestmark = pytest.mark.usefixtures("untraced")
slow = pytest.mark.slow


def tokenizer():
    """`StopStringCriteria` needs the last word."""
    words = Tokenizer(WordLevel({str(n): n for n in range(VOCABULARY - 1)} | {"abcdef": 95}, "0"))
    words.pre_tokenizer = Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", padding_side="left")


def test_it_changes_only_generate_and_can_be_undone():
    model, inputs = model_of(), prompts()
    before, names = copy.deepcopy(model), set(vars(model))
    assert accelerate(accelerate(model), ["-attention"], force=True) is model
    assert_same_tokens(before, model, inputs, max_new_tokens=3)
    model.generate(**inputs, max_new_tokens=3, no_repeat_ngram_size=2)
    assert Report.from_json(report_of(model).to_json()) == report_of(model)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert model.generation_config == before.generation_config
    assert restore(restore(model)) is model and set(vars(model)) == names
    with pytest.raises(ValueError, match=r"accelerate\(model\) comes first"):
        report_of(model)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"model with generate\(\), not a Linear"):
        accelerate(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="unknown pass 'atention'"):
        accelerate(model := model_of(), ["atention"])
    assert "generate" not in vars(model)
    with pytest.raises(ValueError, match="no_such_option"):
        accelerated(model).generate(**prompts(), no_such_option=1)


@slow
@pytest.mark.oldest
def test_importing_the_package_does_not_import_transformers():
    code = "import sys, fusion_passes; assert not {'transformers', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@slow
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_uses_its_own_weights(duplicate):
    fast, inputs = accelerated(model_of()), prompts()
    first = fast.generate(**inputs, max_new_tokens=20)
    twin = duplicate(fast)
    twin.lm_head.weight.neg_()
    assert assert_same_tokens(restore(copy.deepcopy(twin)), twin, inputs).tolist() != first.tolist()


@slow
def test_a_pipeline_needs_no_other_argument():
    model = model_of()
    fast, texts = accelerated(model), ["1 2 3 4", "7 8"]
    ours, theirs = (
        hf.pipeline("text-generation", each, tokenizer=tokenizer(), device=DEVICE)(
            texts, batch_size=2, max_new_tokens=8, do_sample=False
        )
        for each in (fast, model)
    )
    assert ours == theirs and report_of(fast).counts["generate"] == 1 and not reasons(fast)


@slow
def test_the_callable_by_itself():
    loop, inputs = DecodeLoop(force=True), prompts() | {"max_new_tokens": 9}
    for model in (model_of(), model_of("sliding")):
        ours, theirs = Streamer(), Streamer()
        tokens = model.generate(**inputs, streamer=ours, custom_generate=loop)
        assert tokens.tolist() == model.generate(**inputs, streamer=theirs).tolist()
        assert ours.received == theirs.received
    assert loop.report.counts["generate"] == 2 and not loop.report.skipped
    beams = model.generate(**inputs, num_beams=2, custom_generate=loop)
    assert beams.tolist() == model.generate(**inputs, num_beams=2).tolist()
    with pytest.raises(ValueError, match="streamer"):
        model.generate(**inputs, num_beams=2, streamer=Streamer(), custom_generate=loop)
    with pytest.raises(ValueError, match="what assisted_generation needs"):
        model.generate(**prompts(batch=1), assistant_model=model, custom_generate=loop)
    with pytest.raises(TypeError, match="called by transformers"):
        loop(model, inputs["input_ids"], [], [], model.generation_config)


class OwnTopK(hf.TopKLogitsWarper):
    def __call__(self, ids, scores):
        return -scores


def _processors(*given, **options):
    return {"logits_processor": list(given), **options}


_SAMPLED = {"do_sample": True, "top_k": 0}
OTHER_CALLS = {
    "the search has beams": {"num_beams": 2},
    "NoRepeatNGramLogitsProcessor is not known": {"no_repeat_ngram_size": 2},
    "OwnTopK is not known": _processors(OwnTopK(3)),
    "TypicalLogitsWarper is not known": {"do_sample": True, "typical_p": 0.5},
    "is given without do_sample": _processors(hf.TopKLogitsWarper(3)),
    "not in its usual place": _processors(hf.TopPLogitsWarper(0.5), **_SAMPLED, temperature=2.0),
    "min_tokens_to_keep": _processors(hf.TopPLogitsWarper(0.1, min_tokens_to_keep=3), **_SAMPLED),
    "ignores more than the prompt": _processors(hf.RepetitionPenaltyLogitsProcessor(2.0, 9)),
    "MaxTimeCriteria is not known": {"max_time": 1e6},
    "StopStringCriteria is not known": {"stop_strings": ["1", "5"], "tokenizer": tokenizer()},
    "the mode is assisted_generation": {"prompt_lookup_num_tokens": 2},
    "there is no cache": {"use_cache": False},
    "disable_compile is set": {"disable_compile": True},
    "the argument is_causal is not known": {"is_causal": True},
    "is_causal is off; transformers' loop runs unchanged": {"is_causal": False},
    "custom_generate is given": {"custom_generate": lambda model, ids, **others: -ids},
}


@slow
@pytest.mark.parametrize("reason", OTHER_CALLS)
def test_other_calls_take_the_stock_loop(reason):
    model, inputs, results = model_of(), prompts(batch=1), []
    for each in (fast := accelerated(model), model):
        torch.manual_seed(1)
        results.append(each.generate(**inputs, max_new_tokens=30, **OTHER_CALLS[reason]).tolist())
    assert results[0] == results[1]
    (given,) = reasons(fast)
    assert reason in given and not report_of(fast).counts["generate"]


@slow
def test_returned_scores_come_with_the_usual_cache():
    model = model_of()
    inputs = prompts() | {"output_scores": True, "return_dict_in_generate": True}
    fast = accelerated(model)
    ours, theirs = (each.generate(**inputs, max_new_tokens=5) for each in (fast, model))
    torch.testing.assert_close(ours.scores, theirs.scores)
    assert_same_cache(ours[CACHE], theirs[CACHE])
    assert reasons(fast) == ["output_scores is set; transformers' loop runs with our backend"]


def test_a_static_cache_that_stands_in_has_room_for_the_callers_own_limit():
    model, inputs = model_of(), prompts() | {"suppress_tokens": [3], "max_new_tokens": 2}
    inputs["stopping_criteria"] = [hf.MaxLengthCriteria(20)]
    fast = accelerated(model)
    assert fast.generate(**inputs).tolist() == model.generate(**inputs).tolist()
    assert reasons(fast)[0].endswith("with our backend")


def _with_hook():
    model = model_of()
    model.lm_head.register_forward_hook(lambda module, inputs, output: -output)
    return model


def _with_a_window_that_follows_the_cache(is_marked=False):
    layers = {"attention_types": [[["local"], 2]], "window_size": 8, "num_heads": 4}
    model = tiny_model("gpt_neo", dtype=torch.float32, **layers)
    model._can_compile_fullgraph = is_marked
    return model


OTHER_MODELS = {
    "forward hooks": _with_hook,
    "training mode": lambda: model_of().train(),
    "is_causal is off": lambda: model_of(is_causal=False),
    "fit for a static cache": _with_a_window_that_follows_the_cache,
    "other logits": lambda: _with_a_window_that_follows_the_cache(is_marked=True),
    "drops its cache": lambda: tiny_model(
        "phi3", dtype=torch.float32, original_max_position_embeddings=12
    ),
}


@slow
@pytest.mark.parametrize("reason", OTHER_MODELS)
def test_other_models_take_the_stock_loop(reason):
    model, inputs = OTHER_MODELS[reason](), prompts() | {"max_new_tokens": 20}
    fast, expected = accelerated(model), model.generate(**inputs).tolist()
    for _ in range(2):
        assert fast.generate(**inputs).tolist() == expected
    (given,) = reasons(fast)
    assert reason in given


@slow
def test_a_window_other_than_the_models_takes_the_stock_loop():
    model, inputs = model_of(), prompts() | {"max_new_tokens": 20}
    fast, config = accelerated(model), model_of("sliding").config
    ours, theirs = (
        each.generate(**inputs, **{CACHE: hf.DynamicCache(config=config)}) for each in (fast, model)
    )
    assert ours.tolist() == theirs.tolist() and "window is not the model's" in reasons(fast)[0]


def test_training_mode_counts_only_where_it_may_matter():
    model = model_of()
    model.resize_token_embeddings(VOCABULARY + 8, mean_resizing=False)
    fast = accelerated(model)
    assert_same_tokens(model, fast, prompts(), max_new_tokens=3)
    fast.model.layers[1].self_attn.train()
    fast.generate(**prompts(), max_new_tokens=2)
    assert reasons(fast)[0].startswith("model.layers.1.self_attn is in training mode")


def test_the_cpu_needs_force():
    model = fusion_passes.accelerate(model_of().cpu())
    model.generate(prompts()["input_ids"].cpu(), max_new_tokens=2)
    assert "force=True" in reasons(model)[0] and not report_of(model).counts
