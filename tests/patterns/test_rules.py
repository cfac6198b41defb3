"""What holds for every rule, and for the engine that runs them."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.pattern_matcher import PatternMatcherPass

from fusion_passes import QKNormRopeFusionPass, QKNormRopeFusionPattern
from fusion_passes.pipeline import Pipeline
from fusion_passes.testing import RecordingBackend, copy_of
from fusion_patterns.engine.run import Run
from fusion_patterns.engine.traced import trace
from fusion_patterns.idioms.sweeps import sweeps
from fusion_patterns.rules.add_rms_norm import AddRMSNormFusionPattern
from fusion_patterns.rules.linear_attention.gated_norm import MeanSquarePattern
from fusion_patterns.rules.linear_attention.unread import UnreadMixer
from fusion_patterns.rules.mla.cache import MlaCachePattern
from fusion_patterns.rules.moe.router import RouterLinearPattern
from tests.harness import DEVICE, check, randn
from tests.patterns.quant_spellings import check as check_quantised
from tests.patterns.spellings import norm, rope, unit


def fusing_rules():
    """Those for one kind of model are left out of the quick subset."""
    for rule in Pipeline().rules():
        marks = [pytest.mark.slow] * (rule.name in ("mla", "linear_attention", "moe"))
        # One's example needs a process group, and the other only reports.
        if not isinstance(rule, MeanSquarePattern | UnreadMixer):
            yield pytest.param(rule, marks=marks, id=type(rule).__name__)


@pytest.mark.parametrize("rule", fusing_rules())
def test_each_rule_fuses_its_own_example_once(rule):
    inputs = [tensor.to(DEVICE) for tensor in rule.get_inputs()]
    judge = check_quantised if rule.reads_quantised else check
    backend = judge(rule.pattern, *inputs, passes=[rule.name])
    builds_on_another = isinstance(rule, MlaCachePattern | RouterLinearPattern)
    assert backend.report.counts == {rule.name: 1 + builds_on_another}
    again = copy_of(backend.after[0].graph)
    assert not backend.pipeline.rewrite(again.graph).counts
    assert again.graph.python_code("self").src == backend.after[0].graph.python_code("self").src


def complex_rope(x, w):
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.view_as_complex(w.view(4, 4, 2))[:1]).flatten(-2)


IDIOMS = {
    "RMSNormIdiom": lambda x, w: unit(x),
    "RopeIdiom": lambda x, w: rope(w, x, x.sin()),
    "ComplexRopeIdiom": complex_rope,
    "GateIdiom": lambda x, w: F.silu(w) * w.cos(),
    "MatmulIdiom": lambda x, w: (x.unsqueeze(2) * w.t().unsqueeze(0)).sum(1),
    "PaddedMatmulIdiom": lambda x, w: (F.pad(x, (0, 0, 0, 7)) @ w.t())[:-7],
}


@pytest.mark.parametrize("idiom", IDIOMS)
def test_each_idiom_is_raised_and_then_lowered_to_the_same_graph(idiom):
    module = trace(IDIOMS[idiom], [torch.randn(1, 8), torch.randn(4, 8)])
    before, run = str(module.graph), Run(module.graph, [], force=True)
    run.rewrite(sweeps, [])
    assert [type(site.rule).__name__ for site in run.rewriter.sites] == [idiom]
    assert str(module.graph) == before


@pytest.mark.parametrize("route", ["pattern", "pass"])
def test_the_public_examples_work_on_a_graph_of_ones_own(route):
    rule = QKNormRopeFusionPattern()
    inputs = rule.get_inputs()
    module = trace(lambda *inputs: rule.pattern(*inputs), inputs)
    if route == "pattern":
        matcher = PatternMatcherPass()
        rule.register(matcher)
        matcher.apply(module)
    else:
        fusion = QKNormRopeFusionPass(force=True)
        fusion(module.graph)
        assert fusion.report.counts == {"qk_norm_rope": 1}
    module.recompile()
    assert "fusion.qk_norm_rope" in module.code
    torch.testing.assert_close(module(*inputs), rule.pattern(*inputs))


def test_what_is_raised_but_not_fused_goes_back_to_aten():
    def function(x, weight, cos, sin):
        return norm(x + x, weight), rope(norm(x * 2, weight), cos, sin)

    backend = check(function, randn(3, 2, 8), randn(8), *randn(2, 3, 1, 8))
    assert backend.report.counts == {"add_rms_norm": 1}
    assert len(backend.calls(torch.ops.aten.rsqrt.default)) == 1
    assert "canonical" not in backend.after[0].code


def test_a_rule_that_raises_costs_only_its_site(monkeypatch):
    def broken(self, rewriter, node):
        rewriter.emit(torch.ops.aten.neg.default, node)
        raise KeyError("oops")

    monkeypatch.setattr(AddRMSNormFusionPattern, "replacement", broken)
    backend = RecordingBackend(strict=False)
    torch.compile(lambda x, w: norm(x + x, w), backend=backend)(randn(3, 8), randn(8))
    assert backend.reasons == {("add_rms_norm", "the rule raised KeyError('oops')")}
    assert backend.after[0].code == backend.before[0].code


def test_a_graph_that_reads_strides_keeps_them():
    def function(x, residual, weight):
        return norm(x + residual, weight).as_strided((4, 8), (1, 4))

    backend = check(function, randn(8, 4).t(), randn(8, 4).t(), randn(8))
    assert not backend.report.counts and "depends on strides" in str(backend.report)


def test_results_do_not_come_to_share_memory():
    def function(x, weight):
        return norm(x + x, weight), x.float(), x.float()

    _, first, second = torch.compile(function, backend=RecordingBackend())(randn(3, 8), randn(8))
    assert first.data_ptr() != second.data_ptr()
