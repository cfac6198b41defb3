"""What `tune` finds for an op: how it decides, what it stores, and what a compile makes of it."""

import contextlib
import functools
import os
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fusion_kernels.cards import tuning_file
from fusion_kernels.cards.card import HOPPER, Card
from fusion_kernels.cards.problem import Baseline, Count, Problem
from fusion_kernels.cards.verdicts import Verdict
from fusion_kernels.linear import config as settings
from fusion_passes.cli import crew, trials, tune, tune_ops
from fusion_passes.cli.outcome import Answer, Failure
from fusion_passes.pipeline import Pipeline
from fusion_passes.tuning.processes import JobFailed, side_by_side
from fusion_passes.tuning.settle import Settling, Steps
from fusion_passes.vllm.timing import vary_quantised
from fusion_patterns.engine.target import Target
from tests.cli.conftest import new_process

A100, BATCHES = Card("sm_80"), (1, 16, 32, 64)
EXPERTS = "INDUCTOR bfloat16 2048x768"


def experts(tokens, card=A100, **facts):
    problem = Problem(Count(tokens), **{"widths": (2048, 768)} | facts)
    return card.loses("moe_experts", problem, against=Baseline.INDUCTOR)


def verdict(*losing, model="a", timed=BATCHES, op="moe_experts", case=EXPERTS):
    return Verdict(op, model, (case,), {n: "slower" if n in losing else None for n in timed})


@pytest.fixture
def store(file):
    def write(*verdicts, arch="sm_80"):
        tune.save(file.with_stem(arch), {}, "a card", verdicts)
        new_process()
        return file.with_stem(arch)

    return write


def on_at(card=A100):
    return [n for n in range(1, 70) if not experts(n, card)]


def test_a_verdict_holds_for_its_case_and_between_its_batches(store):
    before = Pipeline().uuid()
    assert not on_at()
    store(verdict(32))
    assert on_at() == [*range(1, 17), 64] and experts(17) == "as tuned on a, slower"
    assert experts(1, widths=(2048, 1024)) and experts(1, dtype=torch.float16)
    assert experts(1, fp8=True) and experts(1, Card("sm_89"))
    assert Pipeline().uuid() != before


def test_a_verdict_says_nothing_beyond_its_batches(store):
    store(verdict(timed=(16, 32)))
    store(verdict(16, timed=(16, 32)), arch="sm_90")
    assert on_at() == [*range(16, 33)] and on_at(HOPPER) == [*range(1, 16), *range(32, 65)]


def test_a_model_replaces_its_own_verdict_and_the_loss_of_another_counts(store):
    store(verdict(1), verdict(64, model="b"))
    store(verdict())
    assert on_at() == [*range(1, 33)]


def test_a_run_on_fewer_batches_keeps_the_other_losses(store):
    store(verdict(32, 64), arch="sm_90")
    store(verdict(timed=(1,)), arch="sm_90")
    assert on_at(HOPPER) == [*range(1, 17)]


def test_a_fault_holds_everywhere_until_its_batches_pass(store):
    store(replace(verdict(1, 16, timed=(1, 16)), is_fault=True), arch="sm_90")
    store(verdict(timed=(1,)), arch="sm_90")
    assert not on_at(HOPPER) and experts(1, HOPPER, widths=(64, 64))
    store(verdict(), arch="sm_90")
    assert on_at(HOPPER) == [*range(1, 65)]


def test_a_tie_gives_a_reason_but_does_not_count_against_another_model(store):
    store(replace(verdict(timed=()), remark="no faster"))
    assert experts(1) == "as tuned on a, no faster"
    store(verdict(model="b"))
    assert on_at() == [*range(1, 65)]


def test_no_verdict_turns_on_what_loses_on_hopper(store):
    store(verdict(case="INDUCTOR bfloat16 2048x24"))
    assert experts(1, widths=(2048, 24)).endswith("sm_80 (force=True fuses it anyway)")


def test_a_question_without_a_batch_needs_all_of_them(store):
    ask = functools.partial(Target(HOPPER).loses, "short_conv", Baseline.INDUCTOR)
    store(verdict(op="short_conv", case="INDUCTOR bfloat16"), arch="sm_90")
    assert ask() is None
    store(verdict(64, op="short_conv", case="INDUCTOR bfloat16"), arch="sm_90")
    assert ask() == "as tuned on a, slower"


def test_attention_is_judged_by_its_requests_and_not_for_a_prefill(store):
    store(verdict(64, op="attention", case="SDPA bfloat16 128x128 rows=4 mask=bool"))
    facts = {"widths": (128, 128), "mask": torch.bool}
    ask = functools.partial(Target(A100).loses, "attention", Baseline.SDPA, **facts)
    assert ask(4, 32) is None and ask(4, 33) == "as tuned on a, slower"
    assert "tune" not in ask(512, 1)


def test_the_reason_names_the_command_where_that_would_settle_it():
    assert "`fusion-passes tune MODEL` times it" in experts(1)
    assert "`fusion-passes tune MODEL --dtype float16`" in experts(1, dtype=torch.float16)
    in_vllm = A100.loses("four_bit_matmul", against=Baseline.MARLIN)
    assert (
        "`fusion-passes tune MODEL --host vllm`" in in_vllm and "FUSION_PASSES_FORCE=1" in in_vllm
    )
    size = ShapeEnv().create_unbacked_symint()
    assert "tune" not in Target(A100, range(65, 999)).loses("moe_experts", Baseline.INDUCTOR, size)
    others = experts(65), experts(1, Card("cpu")), A100.loses("rms_norm", against=Baseline.VLLM_OP)
    assert not [reason for reason in others if "tune" in reason]


def test_a_timed_card_can_be_treated_as_unknown(store, monkeypatch):
    shipped, key = next(iter(settings.shipped_table("sm_90"))), Pipeline().uuid()
    batched = replace(shipped, tokens=16)
    assert settings.linear_config(batched, HOPPER, 8).kernel == "few_tokens"
    monkeypatch.setenv("FUSION_PASSES_SHIPPED", "0")
    new_process()
    assert not on_at(HOPPER) and "FUSION_PASSES_SHIPPED" in experts(1, HOPPER)
    assert settings.linear_config(shipped, HOPPER) == settings.untuned_config(shipped, A100)
    assert settings.linear_config(batched, HOPPER, 8) == settings.CUBLAS
    assert Pipeline().uuid() != key and HOPPER.has_large_tiles
    few = verdict(timed=(8,), op="few_tokens", case=f"CUBLAS bfloat16 {shipped.n}x{shipped.k}")
    store(verdict(), few, arch="sm_90")
    assert on_at(HOPPER) == [*range(1, 65)]
    assert settings.linear_config(batched, HOPPER, 2).kernel == "few_tokens"


def test_verdicts_join_a_file_of_version_1(file, store):
    entries = settings.shipped_table("sm_90")
    tune.save(file, entries, "a card")
    assert file.read_text().startswith('{"version": 1,')
    store(verdict(32), arch="sm_90")
    tune.save(file, {next(iter(entries)): settings.CUBLAS}, "a card")
    file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    assert (
        '{"version": 2,' in file.read_text() and settings.read_table(file).keys() == entries.keys()
    )
    assert tuning_file.users_verdicts() == {"sm_90": [verdict(32)]}


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"1": null', '"0": null', "verdict 1 is malformed"),
        ('"1": null', '"1": true', "verdict 1 is malformed"),
        (f'["{EXPERTS}"]', "null", "verdict 1 is malformed"),
        ('"model": "a", ', "", "not a launch table"),
        ('"verdicts"', '"rows"', "not a launch table"),
        ('"version": 2', '"version": 3', "cannot read version 3"),
    ],
)
def test_a_damaged_verdict_is_named_and_left(old, new, words, store, caplog):
    file = store(verdict())
    file.write_text(text := file.read_text().replace(old, new))
    assert not on_at() and not settings.users_tables()
    assert str(file) in caplog.text and words in caplog.text
    with pytest.raises(Failure, match="left as it is"):
        store(verdict())
    assert file.read_text() == text


QUESTIONS = {
    "any_rewrite": lambda target, n: target.loses("any_rewrite", Baseline.INDUCTOR),
    "moe_experts": lambda target, n: target.loses("moe_experts", Baseline.INDUCTOR, n),
    "router_linear": lambda target, n: target.loses("router_linear", Baseline.CUBLAS, n),
    "short_conv": lambda target, n: target.loses("short_conv", Baseline.INDUCTOR),
    "attention": lambda target, n: target.loses("attention", Baseline.SDPA, 4, n, widths=(128,)),
}


class ImaginedModel:
    """It asks the real card. `saves` gives the microseconds saved by a batch's ops, or raises."""

    def __init__(self, saves, wrong=(), card=A100):
        self.saves, self.wrong, self.card, self.runs = saves, {*wrong}, card, 0

    def ops(self, batch):
        asking = (op for op, ask in QUESTIONS.items() if not ask(Target(self.card), batch))
        return set() if QUESTIONS["any_rewrite"](Target(self.card), batch) else {*asking}

    def __call__(self, job, batches=BATCHES):
        tuning_file.trials[self.card.arch] = trial = tuning_file.Trial(job or ())
        steps = Steps(asked=trial.asked)
        try:
            for batch in batches:
                ops, logits = set() if job is None else self.ops(batch), torch.ones(batch, 8)
                steps.us[batch] = 1000 - self.saves(ops, batch)
                steps.logits[batch] = logits * (2 if ops & self.wrong else 1.01 if ops else 1)
                steps.nudged[batch] = logits * 1.01
        except RuntimeError as error:
            steps.failure = str(error)
        del tuning_file.trials[self.card.arch]
        return steps

    def settle(self, stored=(), size=8, deadline=float("inf")):
        def run(jobs):
            self.runs += 1
            return [*map(self, jobs)]

        found = Settling(run, "a", [*stored], BATCHES, torch.bfloat16, False)
        self.rounds = [*found.rounds(size, deadline)]
        return found


def saving(**by_op):
    return lambda ops, batch: sum(by_op.get(op, [0] * 4)[BATCHES.index(batch)] for op in ops)


def batches_of(settling):
    return {op: settling.now.batches_with(op) for op in settling.tried}


def test_what_wins_is_turned_on_and_what_loses_is_turned_off(store):
    model = ImaginedModel(
        saving(moe_experts=[200, 90, -50, -90], router_linear=[9, -40, 0, 0], attention=[2] * 4)
    )
    settling = model.settle()
    assert batches_of(settling) == {
        "moe_experts": [1, 16], "router_linear": [1], "short_conv": [], "attention": []
    }  # fmt: skip
    assert settling.now.us == {1: 791, 16: 910, 32: 1000, 64: 1000}
    store(*settling.verdicts)
    assert model.ops(8) == {"any_rewrite", "moe_experts"}
    assert "the step was no faster" in QUESTIONS["attention"](Target(A100), 1)


def test_an_op_that_is_wrong_or_fails_is_off_however_fast():
    def saves(ops, batch):
        if "attention" in ops:
            raise RuntimeError("out of shared memory")
        return 100 * len(ops)

    settling = ImaginedModel(saves, wrong=["router_linear"]).settle()
    on = [*BATCHES]
    assert batches_of(settling) == {
        "moe_experts": on, "short_conv": on, "router_linear": [], "attention": []
    }  # fmt: skip
    assert "out of shared memory" in settling.tried["attention"]
    assert settling.fault(settling.before) and not settling.fault(settling.now)


def test_an_op_for_all_batches_is_left_as_it_is_if_it_wins_and_loses():
    settling = ImaginedModel(saving(short_conv=[100, 0, 0, -50], attention=[30] * 4)).settle()
    assert batches_of(settling)["short_conv"] == [] and settling.now.us[1] == 970
    assert "loses at others" in settling.found["short_conv"].remark


def test_ops_that_clash_are_not_both_turned_on():
    def saves(ops, batch):
        pair = len(ops & {"moe_experts", "attention"})
        return (0, 50, -200)[pair] - 30 * ("router_linear" in ops)

    settling = ImaginedModel(saves).settle()
    assert sorted(batches_of(settling)[x] for x in ("moe_experts", "attention")) == [[], [*BATCHES]]
    assert all(gain >= 1 for gain in settling.now.gains_over(settling.before).values())


def test_a_card_on_which_nothing_is_on_gets_there_in_rounds():
    model = ImaginedModel(saving(attention=[100] * 4), ["short_conv"], Card("gfx942"))
    assert model.settle().now.us[64] == 900 and model.rounds[0] == ["any_rewrite"]


def test_ops_that_win_only_together_are_on_after_the_first_run(store):
    model = ImaginedModel(lambda ops, batch: 100 * ({"attention", "moe_experts"} <= ops))
    settling = model.settle(deadline=0)
    assert model.runs == 1 and settling.now.us[1] == 900
    assert model.settle(settling.verdicts).tried["attention"][1] > 1.1 and model.runs == 3
    store(*settling.found.values())
    assert model.ops(8) == QUESTIONS.keys()


def test_beyond_its_batches_an_op_turned_on_with_others_keeps_the_cards_reason(store):
    model = ImaginedModel(saving(moe_experts=[100] * 4))
    ask = functools.partial(QUESTIONS["moe_experts"], Target(A100))
    untuned, few = ask(32), BATCHES[:2]
    settling = Settling(
        lambda jobs: [model(x, few) for x in jobs], "a", [], few, torch.bfloat16, False
    )
    next(settling.rounds(8, 0))
    store(*settling.found.values())
    assert ask(16) is None and ask(32) == untuned


def test_ops_that_wait_for_another_trial_are_not_said_to_be_on():
    settling = ImaginedModel(saving(), wrong=["router_linear"]).settle(deadline=0)
    assert "moe_experts" in settling.untried() and not settling.now.batches_with("moe_experts")
    assert "Turned on" not in tune_ops._answer(settling, [*BATCHES], "vllm").text
    settling = ImaginedModel(saving(moe_experts=[100] * 4)).settle(deadline=0)
    assert "Turned on together: " in tune_ops._answer(settling, [*BATCHES], "vllm").text


def test_a_loss_among_ops_that_were_turned_on_together_is_found(store):
    model = ImaginedModel(saving(attention=[200] * 4, moe_experts=[50, 50, 0, -50]))
    store(*model.settle().verdicts)
    assert model.runs == 3 and model.ops(32) - model.ops(33) == {"moe_experts"}


def test_an_op_that_the_trial_could_not_turn_on_gets_no_verdict(monkeypatch):
    def for_many_batches(target, batch):
        problem = Problem(Count(None), scales="int8")
        return target.card.loses("four_bit_matmul", problem, against=Baseline.INDUCTOR)

    monkeypatch.setitem(QUESTIONS, "four_bit_matmul", for_many_batches)
    settling = ImaginedModel(saving()).settle()
    assert (
        not settling.found["four_bit_matmul"].losses
        and "not timed" in settling.tried["four_bit_matmul"]
    )


def test_runs_add_up():
    model, verdicts = ImaginedModel(lambda ops, batch: 50 * len(ops)), []
    for _ in range(3):
        verdicts = model.settle(verdicts, size=2, deadline=0).verdicts
    assert len(model.rounds) == 1 and {x.op for x in verdicts} == QUESTIONS.keys() - {"any_rewrite"}
    assert not [each for each in verdicts if each.remark]


def test_what_the_command_prints_and_stores(config, file, command, monkeypatch):
    model = ImaginedModel(saving(moe_experts=[200, 90, -50, -90]), wrong=["attention"])
    monkeypatch.setattr(tune, "require_gpu", lambda what: None)
    monkeypatch.setattr(tune, "card_of", lambda device: A100)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (8e10, 8e10))
    monkeypatch.setattr(tune, "groups_of", lambda *args: [[]])
    monkeypatch.setattr(tune, "_search", lambda *args: Answer("", {}))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16))
    monkeypatch.setattr(
        crew, "side_by_side", lambda jobs, _: [model(x.verdicts, x.batches) for x in jobs]
    )
    command = functools.partial(command, "tune", "--tokens", *BATCHES, "--layers", 2)
    result = command(config())
    lines = [" ".join(line.split()) for line in result.out.splitlines()]
    assert result.code == 0 and "moe_experts 1.25x 1.10x 0.95x 0.92x 1, 16" in lines
    assert "All passes, after the verdicts 1.25x 1.10x 1.00x 1.00x" in lines
    assert "attention: with it, the logits were wrong at batch 1" in lines
    new_process()
    assert "moe_experts" in model.ops(16) - model.ops(17)

    model.wrong = {"any_rewrite"}
    result = command(config(), "--json")
    assert result.code == 1 and "wrong" in result.data["gains"]["after"]
    assert (
        len({each.model for each in tuning_file.parse(file.with_stem("sm_80").read_text())[1]}) == 1
    )
    failed = Steps(failure="no memory", lacks_memory=True)
    monkeypatch.setattr(crew, "side_by_side", lambda jobs, _: [failed] * len(jobs))
    assert "(no memory); --layers makes" in command(config()).out
    assert "No op was timed" in command(config(model_type="t5")).out


@pytest.mark.parametrize(("recurs", "alone"), [(False, 4), (True, 1)])
def test_a_failure_counts_only_if_it_recurs_alone(recurs, alone, monkeypatch):
    sizes = []

    def run(jobs, quiet):
        sizes.append(len(jobs))
        fails = [job.verdicts is not None and (recurs or len(jobs) > 1) for job in jobs]
        return [JobFailed("it hung") if each else Steps() for each in fails]

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (8e10, 8e10))
    monkeypatch.setattr(crew, "host_memory", lambda: 128e9)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16))
    monkeypatch.setattr(crew, "side_by_side", run)
    job = trials.Job("a", False, 1, 1, "transformers", "bfloat16", [*BATCHES], A100)
    host, ours = crew.Crew("transformers", 1e6).run([job, replace(job, verdicts=[])])
    assert not host.failure and bool(ours.failure) == recurs and sizes == [8, *[1] * alone]


def test_logits_that_rounding_does_not_move_settle_nothing():
    steps = Steps({1: 1.0}, {1: torch.ones(1, 8)}, {1: torch.ones(1, 8)})
    assert (
        "cannot tell"
        in Settling(lambda _: [steps] * 3, "a", [], [1], torch.bfloat16, False).obstacle
    )


@pytest.mark.parametrize("dtype", [torch.int32, torch.int8, torch.float8_e4m3fn])
def test_quantised_weights_get_every_sign_and_positive_scales(dtype):
    weight, scale, order = (
        torch.zeros(64, 64, dtype=dtype),
        torch.zeros(64),
        torch.zeros(1, 8).int(),
    )
    vary_quantised({"weight": weight, "weight_scale": scale, "g_idx": order})
    assert 0.4 < (weight.float() < 0).float().mean() < 0.6 and (scale > 0).all() and not order.any()


def _takes_turns(turn):
    spans = []
    for _ in range(2):
        with turn():
            spans.append((time.monotonic(), time.sleep(0.1) or time.monotonic()))
    return spans


def _dies(turn):
    with turn():
        os._exit(7)


def _raises(turn):
    raise ValueError("no")


@pytest.mark.slow
@pytest.mark.oldest
def test_processes_take_turns_and_outlive_one_that_dies():
    first, dead, second, raised = side_by_side([_takes_turns, _dies, _takes_turns, _raises])
    times = [t for pair in zip(first, second, strict=True) for span in pair for t in span]
    assert times == sorted(times)
    assert (str(dead), str(raised)) == ("its process ended with code 7", "ValueError: no")


@pytest.mark.slow
@pytest.mark.oldest
def test_the_check_passes_a_fused_step_and_not_a_wrong_one(config, monkeypatch):
    monkeypatch.setattr(trials, "step_timer", lambda step, ids: lambda samples: 1.0)
    folder, cpu = str(config(num_hidden_layers=1).parent), Card("cpu")

    def run(verdicts):
        job = trials.Job(folder, False, 1, 1, "transformers", "bfloat16", [2], cpu, verdicts, "cpu")
        with (  # A job has its process to itself.
            mock.patch.dict(os.environ),
            mock.patch.dict(tuning_file.trials),
            torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
            torch._functorch.config.patch(enable_autograd_cache=False),
        ):
            return job(contextlib.nullcontext)

    ops = "any_rewrite", "fused_linear", "attention"
    verdicts = [Verdict(op, "a", None, {2: None}) for op in ops]
    runs = [run(None), *[run(verdicts)] * 2]
    settling = Settling(lambda jobs: runs, "a", verdicts, [2], torch.bfloat16, False)
    assert (
        not settling.obstacle and not settling.fault(settling.now) and settling.now.us == {2: 1.0}
    )
    assert ("attention", "SDPA bfloat16 64x64 rows=2 mask=bool repeats_kv=True", 2, True) in (
        settling.now.asked
    )
    config(num_hidden_layers=1, rope_theta=5000.0)
    assert settling.fault(run(verdicts)) == "the logits were wrong at batch 2"
