"""What the author of a rule meets: the example, the plain style, failures, and the test kit."""

import pytest
import torch
from expecttest import assert_expected_inline
from torch._inductor import pattern_matcher as pm

import fusion_passes
from fusion_passes.testing import RecordingBackend, assert_counts, assert_same_results, snapshot
from fusion_patterns.rules.add_rms_norm import AddRMSNormFusionPattern
from tests.families import VOCABULARY, tiny_model
from tests.harness import DEVICE, randn
from tests.patterns.spellings import norm


@pytest.fixture
def example(monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath / "examples")
    return "relu_squared:ReluSquared"


def test_the_example(example):
    backend = RecordingBackend([example])
    assert_same_results(lambda x: x.t().relu().square() + 1, randn(50, 30), backend=backend)
    assert_counts(backend, relu_squared=1)
    assert_expected_inline(
        snapshot(backend.after[0]),
        """\
%0 = example::relu_squared(x=in:bf16[30,50])
""",
    )
    with pytest.raises(AssertionError, match="but fused: relu_squared x1"):
        assert_counts(backend, relu_squared=2)


@pytest.mark.slow
def test_the_example_in_transformers(example):
    backend, ids = RecordingBackend([example, "qk_norm_rope"]), torch.randint(VOCABULARY, (1, 5))
    model = tiny_model("arcee")
    model.config.use_cache = False
    assert_same_results(model, ids.to(DEVICE), backend=backend)
    assert_counts(backend, relu_squared=2, qk_norm_rope=2)


class Plain:
    """Neither a subclass of ours, nor aware that Inductor spells a view as a reshape."""

    def get_inputs(self):
        return [torch.empty(4, 6, device=DEVICE)]

    def register(self, pm_pass):
        def pattern(x):
            return (-x.sin().view(-1)).neg()

        def replacement(x):
            return x.sin().view(-1)

        pm.register_replacement(pattern, replacement, self.get_inputs(), pm.fwd_only, pm_pass)


def test_a_rule_in_the_plain_style():
    backend, x = RecordingBackend([Plain]), randn(3, 8, dtype=torch.float32)
    assert_same_results(lambda x: (-x.sin().view(-1)).neg() * 2, x, backend=backend)
    assert_counts(backend, Plain=1)
    assert not backend.calls(torch.ops.aten.neg.default) + backend.calls(
        torch.ops.aten.view.default
    )


def vandal(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
    raise KeyError("half way")


def function(x, weight):
    return norm(x + x.sin(), weight)


def test_a_pass_that_raises_leaves_the_graph_and_later_passes_run():
    backend = RecordingBackend([vandal, "add_rms_norm"], strict=False)
    assert_same_results(function, randn(3, 8), randn(8), backend=backend)
    assert_counts(backend, add_rms_norm=1)
    assert backend.reasons == {("vandal", "the rule raised KeyError('half way')")}


@pytest.mark.parametrize("passes", [[vandal], ["add_rms_norm"]], ids=["own", "built in"])
@pytest.mark.parametrize("by_variable", [False, True])
def test_strict_mode_raises(passes, by_variable, monkeypatch):
    monkeypatch.setattr(AddRMSNormFusionPattern, "replacement", lambda *args: {}["half way"])
    monkeypatch.setenv("FUSION_PASSES_STRICT", str(int(by_variable)))
    backend = fusion_passes.backend(passes, strict=not by_variable)
    with pytest.raises(Exception, match="half way"):
        torch.compile(function, backend=backend)(randn(3, 8), randn(8))


class NormTanh(fusion_passes.FusionPattern):
    def get_inputs(self):
        return [randn(3, 8), randn(8)]

    def pattern(self, x, weight):
        return torch.nn.functional.rms_norm(x, (8,), weight, 1e-6).tanh()

    def replacement(self, x, weight):
        return norm(x, weight).tanh()


class PlainNormTanh(NormTanh):
    name = "NormTanh"

    def register(self, pm_pass):
        inputs = self.get_inputs()
        pm.register_replacement(self.pattern, self.replacement, inputs, pm.fwd_only, pm_pass)


@pytest.mark.parametrize("rule", [NormTanh, PlainNormTanh])
def test_a_traced_rule_finds_its_own_pattern_with_a_library_norm(rule):
    backend = RecordingBackend([rule])
    assert_same_results(NormTanh().pattern, randn(5, 8), randn(8), backend=backend)
    assert_counts(backend, NormTanh=1)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x.relu(), "the graph has no aten.pow.Tensor_Scalar, the pattern's last op"),
        (
            lambda x: x.sin() ** 2,
            "1 of its 2 ops are there, but aten.sin stands where it has aten.relu.default",
        ),
        (lambda x: x.relu() ** 3, "but an integer, a dtype, another result or its check differs"),
        (lambda x: (y := x.relu()) ** 2 + y, "the result of aten.relu has 2 readers, not 1"),
    ],
)
def test_a_traced_rule_that_finds_nothing_says_how_near_it_came(example, function, reason):
    backend = assert_same_results(function, randn(3, 8), backend=RecordingBackend([example]))
    ((name, found),) = backend.reasons
    assert name == "relu_squared" and found.startswith("nothing matched") and found.endswith(reason)


def test_a_pass_may_leave_its_count_in_matched_count():
    class Counting:
        matched_count = 0

        def __call__(self, graph):
            self.matched_count += 2

    backend = RecordingBackend([Counting()])
    for size in (3, 4):
        assert_same_results(torch.sin, randn(size), backend=backend)
    assert_counts(backend, Counting=4)


def test_a_class_that_takes_vllms_config_is_refused_elsewhere():
    class Configured:
        def __init__(self, vllm_config, head_dim): ...

    class Odd:
        def __init__(self, vllm_config, colour): ...

    with pytest.raises(TypeError, match=r"Configured takes 'vllm_config'.*custom_passes"):
        fusion_passes.backend([Configured])
    with pytest.raises(TypeError, match="it takes 'colour'"):
        fusion_passes.backend([Odd])


def test_the_public_classes_take_vllms_arguments():
    config = object()
    assert not fusion_passes.QKNormRopeFusionPass(config).force
    assert fusion_passes.QKNormRopeFusionPass(True).force
    rule = fusion_passes.QKNormRopeFusionPattern(config, 32, 6, 3, 1e-5)
    inputs = [x.to(DEVICE) for x in rule.get_inputs()]
    assert inputs[0].shape[1:] == (12, 32)
    backend = assert_same_results(rule.pattern, *inputs, backend=RecordingBackend([rule]))
    assert_counts(backend, qk_norm_rope=1)
