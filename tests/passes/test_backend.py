import copy
import pickle

import pytest
import torch
from torch._dynamo.utils import counters

import fusion_passes
from fusion_passes.compile import backend as compile_backend
from fusion_passes.compile.backend import POST_PASS
from fusion_passes.testing import RecordingBackend
from tests.families import static_cache, tiny_model
from tests.harness import DEVICE, check, randn
from tests.patterns.spellings import norm


def block(x, weight):
    return norm(x + x, weight)


@pytest.fixture
def patches(monkeypatch):
    """The settings that each graph is compiled with. Nothing is compiled."""
    seen = []

    def record(module, inputs, config_patches):
        seen.append(config_patches)
        return module.forward

    monkeypatch.setattr(compile_backend, "compile_fx", record)
    return seen


@pytest.mark.parametrize(
    ("arguments", "setting"),
    [
        ({"mode": "reduce-overhead"}, "triton.cudagraphs"),
        ({"mode": "max-autotune"}, "max_autotune"),
        ({"options": {"epilogue-fusion": True}}, "epilogue_fusion"),
    ],
)
def test_the_named_backend_honours_mode_and_options(patches, arguments, setting):
    torch.compile(block, backend="fusion_passes", **arguments)(randn(2, 8), randn(8))
    assert patches[0][setting] is True
    assert patches[0][POST_PASS] is fusion_passes.default_backend.pipeline


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="Unexpected optimization option no_such"):
        torch.compile(block, backend="fusion_passes", options={"no_such": 1})(randn(2, 8), randn(8))


@pytest.mark.slow
def test_it_chains_with_the_users_pass_and_changes_no_global_setting():
    def settings():
        modules = (torch._dynamo.config, torch._inductor.config, torch._functorch.config)
        return [module.get_config_copy() for module in modules]

    torch.compile(lambda x: x + 1)(randn(2))  # Inductor itself fills in some settings on first use.
    before, graphs, backend = settings(), [], fusion_passes.backend(force=True)
    options = {POST_PASS: lambda graph: graphs.append(str(graph))}
    torch.compile(block, backend=backend, options=options, dynamic=True)(randn(2, 8), randn(8))
    assert "rsqrt" in graphs[0] and backend.report.counts == {"add_rms_norm": 1}
    assert settings() == before


def test_a_graph_that_needs_gradients_is_left_alone(patches):
    backend, weight = fusion_passes.backend(force=True), randn(8).requires_grad_()
    with torch.enable_grad():
        torch.compile(block, backend=backend)(randn(2, 8), weight).sum().backward()
    assert POST_PASS not in patches[0] and weight.grad is not None
    assert not backend.report.counts and "needs gradients" in backend.report.skipped[0].reason


def test_a_frozen_graph_is_fused_with_gradients_enabled():
    with torch.enable_grad():
        assert check(block, randn(2, 8), randn(8)).report.counts == {"add_rms_norm": 1}


def test_only_epsilon_is_specialised():
    def function(x, weight, eps, temperature):
        return norm(x + x, weight, eps) / temperature

    backend, x, weight = RecordingBackend(), randn(2, 8, dtype=torch.float32), randn(8).float()
    compiled = torch.compile(function, backend=backend, dynamic=True)
    for eps, temperature, graphs in [(1e-6, 0.5, 1), (1e-6, 0.7, 1), (0.5, 0.7, 2)]:
        torch.testing.assert_close(
            compiled(x, weight, eps, temperature), function(x, weight, eps, temperature)
        )
        assert backend.report.counts == {"add_rms_norm": graphs}


def test_without_force_a_cpu_graph_is_unchanged_and_says_why():
    backend = RecordingBackend(force=False)
    torch.compile(block, backend=backend)(randn(2, 8).cpu(), randn(8).cpu())
    assert backend.after[0].code == backend.before[0].code
    (skip,) = backend.report.skipped
    assert "not known to be faster on cpu" in skip.reason and skip.source.startswith(
        "spellings.py:"
    )


def test_a_pass_holds_no_model():
    backend = check(block, randn(2, 8), randn(8))
    for pipeline in (fusion_passes.QKNormRopeFusionPass(), backend.pipeline):
        data = pickle.dumps(pipeline)
        assert len(data) < 1000 and b"torch" not in data
        assert pickle.loads(data).uuid() == copy.deepcopy(pipeline).uuid() == pipeline.uuid()
    assert not any(name.startswith("fusion_passes") for name in counters["inductor"])


class DoubleNegation(fusion_passes.FusionPattern):
    def get_inputs(self):
        return [torch.empty(2, 3)]

    def pattern(self, x):
        return (-x.sin()).neg()

    def replacement(self, x):
        return x.sin()


@pytest.mark.parametrize("rule", [DoubleNegation(), f"{__name__}:DoubleNegation"])
def test_a_users_own_rule(rule):
    def function(x, weight):
        return block((-x.sin()).neg(), weight)

    backend = check(function, randn(5, 8), randn(8), passes=["add_rms_norm", rule])
    assert backend.report.counts == {"DoubleNegation": 1, "add_rms_norm": 1}


def test_explain_shows_what_hopper_would_get_and_leaves_the_cache_alone():
    model = tiny_model("qwen3", layers=1)
    cache, ids = static_cache(model, 1), torch.ones(1, 1, dtype=torch.long, device=DEVICE)
    report = fusion_passes.explain(model, ids, past_key_values=cache)
    passes = {"qk_norm_rope": 1, "rope_kv_cache": 1, "add_rms_norm": 2, "gated_activation": 1}
    assert report.counts == {**passes, "fused_linear": 5, "attention": 1}
    assert cache.get_seq_length() == 0 and not cache.layers[0].keys.any()


def test_explain_can_be_called_any_number_of_times():
    for width in range(8, 8 * 11, 8):
        report = fusion_passes.explain(block, randn(2, width), randn(width))
        assert report.counts.total() + len(report.skipped) == 1


@pytest.mark.slow
@pytest.mark.newest
def test_the_time_in_our_passes_is_linear_in_layers():
    def seconds(layers):
        def function(x, weight):
            for _ in range(layers):
                x = x + torch.nn.functional.linear(norm(x, weight[0]), weight)
            return x

        backend = RecordingBackend()
        torch.compile(function, backend=backend)(randn(2, 16), randn(16, 16))
        assert backend.report.counts["fused_linear"] == layers
        return backend.pipeline.seconds

    assert min(seconds(128), seconds(129)) < 3 * 8 * max(seconds(16), seconds(17))
