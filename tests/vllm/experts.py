"""`python -m tests.vllm.experts`: the `moe` pass on vLLM's layer, with each backend's weights."""

import functools
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from vllm import distributed
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe.oracle import unquantized
from vllm.model_executor.layers.linear import ReplicatedLinear

from fusion_kernels.cards.card import HOPPER
from fusion_passes.testing.accuracy import assert_accurate
from fusion_passes.vllm import overrides, releases
from fusion_passes.vllm.hooks import start_up
from fusion_passes.vllm.table import PASSES
from fusion_passes.vllm.takeovers import experts, routers
from fusion_passes.vllm.takeovers.takeover import Installation, Place, Stage
from tests.harness import DEVICE, indices, randn
from tests.vllm.stand_ins import choose_experts_as_on_hopper

IS_NEW = not releases.installed().startswith("0.26")
HIDDEN, INNER = 64, 96


def loaded(backend, config=None, **options):
    """A config that holds one layer, that layer's runner, and its weights as in a checkpoint."""
    config = config or VllmConfig(compilation_config=CompilationConfig(mode=0))
    config.kernel_config.moe_backend = backend
    weights = randn(4, 2 * INNER, HIDDEN, scale=0.2), randn(4, HIDDEN, INNER, scale=0.2)
    with set_current_vllm_config(config), torch.device(DEVICE):
        torch.set_default_dtype(torch.bfloat16)
        build = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE
        gate = ReplicatedLinear(HIDDEN, 4, bias=False)
        runner = build(4, 2, HIDDEN, INNER, prefix="layers.0.experts", gate=gate, **options)
        torch.set_default_dtype(torch.float32)
        gate.weight.normal_()
        layer = runner.routed_experts
        layer.w13_weight.copy_(weights[0]), layer.w2_weight.copy_(weights[1])
        layer.quant_method.process_weights_after_loading(layer)
    return config, runner, weights


def route(config, force=True):
    """On a model that is loaded already, and so has vLLM's own class of experts."""
    installation = Installation("moe", PASSES["moe"].takeovers[1:])
    installation.advance(Stage.READY, Place(torch.device(DEVICE), force, config))
    report = installation.report
    return report.counts["moe"], [skip.reason for skip in report.skipped]


def mixture(x, shares, ids, gate_up, down, activation):
    both = torch.einsum("tknh,th->tkn", gate_up[ids], x)
    if activation == "swigluoai":
        gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
        inner = gate * (1.702 * gate).sigmoid() * (up + 1)
    else:
        gate, up = both.chunk(2, -1)
        inner = up * (F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh"))
    return torch.einsum("tkhn,tkn,tk->th", down[ids], inner, shares.to(x.dtype))


def each_layout_gives_the_checkpoints_result():
    cases = [("triton", "silu", 0), ("flashinfer_cutlass", "silu", INNER)]
    cases += [("auto", name, 32 * IS_NEW) for name in ("silu", "gelu_tanh", "swigluoai")]
    x, shares, ids = randn(1, HIDDEN), randn(1, 2).float(), indices([[3, 1]])
    for backend, activation, run in cases:
        config, runner, weights = loaded(backend, activation=activation)
        assert route(config) == route(config) == (2, []), (backend, activation, route(config))
        found = runner.routed_experts.forward_modular(x, shares, ids.int())
        exact = mixture(x.double(), shares, ids, *(w.double() for w in weights), activation)
        assert_accurate(found, mixture(x, shares, ids, *weights, activation), exact)
        assert runner.routed_experts.forward_modular.options[-1] == run


def flashinfer_keeps_all_but_a_few_tokens():
    for backend, most in (("triton", 64), ("flashinfer_cutlass", 8)):
        config, runner, _ = loaded(backend)
        with mock.patch.object(experts, "card_of", lambda device: HOPPER):
            assert route(config, force=False) == (2, [])
        assert runner.routed_experts.forward_modular.most_tokens == most


def another_layout_is_left_with_the_setting_that_helps():
    """As a later release might repack for the same kernel."""
    theirs = unquantized.convert_to_unquantized_kernel_format
    for changes in (
        (lambda w: w.roll(INNER, 1), torch.clone),
        (lambda w: w.flip(2), torch.clone),
        (torch.clone, lambda w: w.flip(2)),
    ):
        config, runner, _ = loaded("flashinfer_cutlass")

        def convert(*args, changes=changes):
            return [change(w) for change, w in zip(changes, theirs(*args), strict=True)]

        with mock.patch.object(unquantized, "convert_to_unquantized_kernel_format", convert):
            count, (reason,) = route(config)
        assert count == 1 and 'FlashInferExperts; moe_backend="triton" leaves them' in reason
        assert "forward_modular" not in vars(runner.routed_experts)


def methods_on_the_instance_stay():
    for owner_of, name, count in (
        (lambda runner: runner.routed_experts, "forward_modular", 1),
        (lambda runner: runner.routed_experts.quant_method, "apply", 1),
        (lambda runner: runner.routed_experts.quant_method.moe_kernel.fused_experts, "apply", 1),
        (lambda runner: runner.router, "_compute_routing", 1),
        (lambda runner: runner.gate, "forward", 2),
    ):
        config, runner, _ = loaded("triton")
        owner = owner_of(runner)
        setattr(owner, name, own := functools.partial(getattr(owner, name)))
        found, reasons = route(config)
        assert found == count and getattr(owner, name) is own
        assert all(f"has a {name} of its own" in reason for reason in reasons)


def a_router_that_has_changed_stays():
    """The grouped router needs no CUDA kernel, so it can be compared with ours anywhere."""
    grouped = {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1}
    config, runner, _ = loaded("triton", **grouped)
    theirs, linear = type(runner.router)._compute_routing, ReplicatedLinear.forward

    @functools.wraps(theirs)
    def halved(*args):
        weights, ids = theirs(*args)
        return weights / 2, ids

    with mock.patch.object(type(runner.router), "_compute_routing", halved):
        count, (reason,) = route(config)
    assert count == 1 and "routes otherwise than our kernel" in reason
    with mock.patch.object(runner.router, "temperature", 0.5, create=True):
        assert route(config) == (1, ["it does not know the temperature of this GroupedTopKRouter"])
    assert "_compute_routing" not in vars(runner.router)
    assert route(config) == (2, [])

    config, runner, _ = loaded("triton")
    capped = functools.wraps(linear)(lambda self, x: (linear(self, x)[0].tanh(), None))
    with mock.patch.object(ReplicatedLinear, "forward", capped):
        _, (reason,) = route(config)
    assert "not a plain linear layer" in reason and "forward" not in vars(runner.gate)


def a_worker_builds_our_class_of_experts_until_the_undo():
    config, built = VllmConfig(compilation_config={"mode": 0, "custom_overrides": ["moe"]}), []
    wrapper = SimpleNamespace(
        vllm_config=config, worker=None, compile_or_warm_up_model=int, shutdown=int,
        load_model=lambda: built.append(loaded("triton", config)[1].routed_experts),
    )  # fmt: skip
    start_up.StartUp(wrapper)
    wrapper.load_model()
    assert built[0].fused is not None  # Before vLLM profiles its memory.
    with mock.patch.object(start_up, "logger") as logger:
        wrapper.compile_or_warm_up_model()
    assert str(logger.info.call_args.args[1]) == "replaced: moe x2"
    overrides.undo()
    assert built[0].fused is None
    assert not hasattr(loaded("triton")[1].routed_experts, "fused")


def given_logits_replace_the_gate():
    config, runner, _ = loaded("triton")
    assert route(config) == (2, []) and routers.can_skip_gate(runner)
    x = randn(1, HIDDEN)
    with set_forward_context(None, config):
        logits, expected = runner.gate(x)[0], runner._forward_impl(x, x, None, None)
        assert torch.equal(routers.after_gate(runner, x, logits, None, None), expected)
        assert not torch.equal(routers.after_gate(runner, x, -logits, None, None), expected)


if __name__ == "__main__":
    choose_experts_as_on_hopper()
    with set_current_vllm_config(VllmConfig()), tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel(backend="gloo")
        with torch.no_grad():
            a_worker_builds_our_class_of_experts_until_the_undo()
            each_layout_gives_the_checkpoints_result()
            flashinfer_keeps_all_but_a_few_tokens()
            another_layout_is_left_with_the_setting_that_helps()
            methods_on_the_instance_stay()
            a_router_that_has_changed_stays()
            given_logits_replace_the_gate()
    print("all agree")
