"""Every op in one AOTInductor package, whose proxy executor passes arguments in its own way."""

import pytest
import torch

from fusion_passes import Pipeline
from tests.harness import DEVICE, indices, randn
from tests.kernels.four_bit_cases import layer
from tests.kernels.op_calls import copied, every_call

QUICKLY = {"aot_inductor.compile_wrapper_opt_level": "O0", "aot_inductor.precompile_headers": False}


class Calls(torch.nn.Module):
    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def forward(self, tensors):
        results = []
        for (name, constants), given in zip(self.calls, tensors, strict=True):
            results.append(getattr(torch.ops.fusion, name)(**constants, **given))
        return [each for each in results if each is not None]


def holds_tensors(argument):
    return any(isinstance(each, torch.Tensor) for each in torch.utils._pytree.tree_leaves(argument))


@pytest.mark.slow
@pytest.mark.oldest
def test_every_op_runs_in_a_package(tmp_path):
    usual = every_call()
    rows = {"positions": indices([[0, 1, 2]] * 3), "mrope_section": [2, 1, 1]}
    variants = {
        "fused_linear": {"biases": [randn(6)], "x_residual": randn(3, 16), "norm": True},
        "qk_norm_rope": {**rows, "out_dtype": torch.float32},
        "quantize": {"dtype": torch.int8, "max_scale": 0.01},
        "rope_kv_cache": {"slots": None, "out_dtype": torch.bfloat16},
        "gated_activation": {"out_dtype": torch.float16},
        "norm_quant": {"dtype": torch.float8_e4m3fn},
    }
    calls = [*usual.items(), *((name, usual[name] | more) for name, more in variants.items())]
    calls.append(("quant_matmul", {"x": randn(3, 32), **layer(8, 32, "zeros", group=32).arguments}))
    tensors = [{key: x for key, x in given.items() if holds_tensors(x)} for _, given in calls]
    model = Calls(
        [(name, {k: x for k, x in given.items() if not holds_tensors(x)}) for name, given in calls]
    )
    package = torch._inductor.aoti_compile_and_package(
        torch.export.export(model, (copied(tensors),)),
        package_path=str(tmp_path / "ops.pt2"),
        inductor_configs=QUICKLY,
    )
    ours, theirs = copied(tensors), copied(tensors)
    got, want = torch._inductor.aoti_load_package(package)(ours), model(theirs)
    torch.testing.assert_close((got, ours), (want, theirs), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.newest
def test_the_passes_run_on_an_exported_program(tmp_path):
    layers = torch.nn.RMSNorm(32), torch.nn.Linear(32, 16, bias=False)
    model, x = torch.nn.Sequential(*layers).to(DEVICE), torch.randn(3, 32, device=DEVICE)
    passes = Pipeline(force=True)
    package = torch._inductor.aoti_compile_and_package(
        torch.export.export(model, (x,)),
        package_path=str(tmp_path / "model.pt2"),
        inductor_configs={"post_grad_custom_post_pass": passes, **QUICKLY},
    )
    assert passes.report.counts == {"fused_linear": 1}
    torch.testing.assert_close(torch._inductor.aoti_load_package(package)(x), model(x))
