"""`python -m tests.vllm.overrides`: each override against PyTorch, and on a GPU against vLLM."""

import dataclasses
import os
import pkgutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm
from vllm import ir
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.activation import SiluAndMul

from fusion_kernels.cards.card import Card
from fusion_kernels.runtime.op import plans
from fusion_passes.vllm import overrides, paged_attention
from fusion_passes.vllm.table import OVERRIDES, Row
from fusion_passes.vllm.takeovers import adapters
from fusion_passes.vllm.takeovers.ops import Dispatch
from tests.harness import DEVICE, randn
from tools.vllm_ops import Cases, assert_same, outcome

BY_LAYER = {name for name, override in OVERRIDES.items() if override.needs_model}


def ran_ours(work):
    plans.clear()
    return work(), bool(plans)


def each_agrees():
    covered = set()
    for name in Cases.names():
        for sizes in [(1, DEVICE), (300, DEVICE)] if DEVICE == "cuda" else [(3, DEVICE, 512)]:
            stock = getattr(Cases(*sizes), name)()
            assert overrides.apply([stock.override], force=True).replaced == [stock.override], name
            case = getattr(Cases(*sizes), name)()
            expected = outcome(case, case.reference)
            found, is_ours = ran_ours(lambda case=case: outcome(case, case.call))
            assert is_ours, name
            assert_same(found, expected, name)
            assert_same(outcome(case, case.call), expected, f"{name}, replayed")
            overrides.undo()
            if DEVICE == "cuda":
                theirs, is_ours = ran_ours(lambda stock=stock: outcome(stock, stock.call))
                assert not is_ours, name
                assert_same(found, theirs, f"{name}, against vLLM")
            covered.add(stock.override)
    assert covered == OVERRIDES.keys() - BY_LAYER


def twice_is_once_and_undo_restores():
    def state():
        key = DEVICE.upper()
        kernels = torch._C._dispatch_has_kernel_for_dispatch_key("_moe_C::moe_sum", key)
        return (
            ir.ops.rms_norm.get_priority(),
            list(ir.ops.rms_norm.impls),
            {*op_registry_oot},
            kernels,
        )

    names, before = ["all"], state()
    first, applied = overrides.apply(names, force=True), state()
    assert {*first.replaced} == OVERRIDES.keys() - BY_LAYER and not first.skipped
    assert overrides.apply(names, force=True) == first and state() == applied != before
    ir.ops.rms_norm.set_default(before[0])  # As a new worker does.
    assert overrides.apply(names, force=True) == first and state()[0] == applied[0]
    case = Cases(2, DEVICE, 128).silu_and_mul()
    overrides.undo()
    overrides.undo()
    assert state() == before
    assert not ran_ours(lambda: outcome(case, case.call))[1]


def a_changed_or_missing_op_is_skipped():
    (known,) = OVERRIDES["moe_sum"].takeovers
    changed = dataclasses.replace(known, schema=known.schema.replace("Tensor input", "Tensor x"))
    first = OVERRIDES["moe_topk"].takeovers[0]
    for takeovers, reason in (
        ((changed,), "_moe_C::moe_sum has another schema than we know: "),
        ((first, Dispatch("_moe_C::gone", None, "() -> ()")), "this vLLM has no op _moe_C::gone"),
    ):
        with mock.patch.dict(OVERRIDES, moe_sum=Row(*takeovers)):
            result = overrides.apply(["moe_sum", "rms_norm"], force=True)
        assert str(result).startswith(f"replaced: rms_norm; left moe_sum: {reason}"), result
    assert DEVICE == "cuda" or not torch._C._dispatch_has_kernel_for_dispatch_key(first.name, "CPU")
    overrides.undo()


def a_function_is_replaced_where_it_is_imported():
    function = OVERRIDES["hc_head"].takeovers[1]
    home, _, name = function.name.partition(":")
    root, theirs = Path(vllm.__file__).parent, pkgutil.resolve_name(function.name)
    files = (root / "models").rglob("*.py")
    paths = [x.relative_to(root.parent).with_suffix("") for x in files if name in x.read_text()]
    assert {".".join(path.parts) for path in paths} == {*function.importers}
    early, late = (SimpleNamespace(**{name: theirs}) for _ in range(2))
    with mock.patch.dict(sys.modules, {function.importers[0]: early}):
        overrides.apply(["hc_head"], force=True)
        assert getattr(early, name) is getattr(sys.modules[home], name) is not theirs
        sys.modules[function.importers[1]], vars(late)[name] = late, getattr(early, name)
        overrides.undo()
    assert all(getattr(module, name) is theirs for module in (early, late, sys.modules[home]))


def what_we_cannot_take_goes_to_vllm():
    overrides.apply(["rms_norm", "rotary_embedding"], force=True)
    x, weight = randn(3, 64), randn(64)
    found, is_ours = ran_ours(lambda: ir.ops.rms_norm(x, weight, 1e-6, 32))
    assert not is_ours
    torch.testing.assert_close(found, ir.ops.rms_norm.impls["native"].impl_fn(x, weight, 1e-6, 32))
    if DEVICE == "cuda":
        case = Cases(3, DEVICE).rotary_embedding()
        expected, _ = case.reference(*case.inputs[:2])
        (found, _), is_ours = ran_ours(lambda: case.call(*case.inputs[:2]))
        assert not is_ours
        assert_same([found], [expected], "a query without a key")
    overrides.undo()


def a_method_on_the_instance_is_not_bypassed():
    overrides.apply(["silu_and_mul"], force=True)
    for name in ("forward", "_forward_method"):
        layer, x = SiluAndMul(), randn(2, 64)
        layer._forward_method = torch.compile(layer.forward_native)
        assert ran_ours(lambda layer=layer, x=x: layer(x))[1]
        setattr(layer, name, lambda x: "its own")
        assert layer(x) == "its own"
    overrides.undo()


def below_sm_89_an_fp8_cache_goes_to_vllm():
    cache, scale = torch.zeros(2, 4, 1, 64, dtype=torch.uint8), torch.ones(())
    k, slots = torch.zeros(1, 1, 64), torch.tensor([0])
    with mock.patch.object(paged_attention, "card_of", lambda device: Card("sm_86")):
        with pytest.raises(ValueError, match="no FP8 on sm_86"):
            adapters.write_cache(k, k, cache, cache, slots, "fp8", scale, scale)
        with pytest.raises(ValueError, match="no FP8 on sm_86"):
            adapters.write_latents(*k[0].split(32, 1), cache[:, :, 0], slots, "fp8", scale)


def by_default_only_winners():
    result = overrides.apply()
    if DEVICE == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert "top_k_per_row" in dict(result.skipped) and result.replaced
    else:
        assert not result.replaced and "only known to be faster on Hopper" in str(result)
    overrides.undo()
    with pytest.raises(ValueError, match="unknown override 'rmsnrom'; the nearest is 'rms_norm'"):
        CompilationConfig(custom_overrides=["rmsnrom"])


if __name__ == "__main__":
    os.environ.pop("FUSION_PASSES_FORCE", None)
    config = VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["all"]))
    config.kernel_config.ir_op_priority.set_default()
    with set_current_vllm_config(config), torch.no_grad():
        each_agrees()
        twice_is_once_and_undo_restores()
        a_changed_or_missing_op_is_skipped()
        a_function_is_replaced_where_it_is_imported()
        what_we_cannot_take_goes_to_vllm()
        a_method_on_the_instance_is_not_bypassed()
        below_sm_89_an_fp8_cache_goes_to_vllm()
        by_default_only_winners()
    print("all agree")
