"""The linears around vLLM's op for all-reduce, add and norm. `custom_ops.py` runs this.

vLLM's own pass puts that op into a graph before ours run. PyTorch stands in for FlashInfer's
kernel, as on two ranks that hold the same values.
"""

import torch
import torch.nn.functional as F
from vllm.compilation.passes.fusion import allreduce_rms_fusion  # noqa: F401  It defines the op.

from fusion_passes.testing import RecordingBackend
from fusion_passes.testing.accuracy import assert_accurate
from fusion_patterns.graph.nodes import called_op
from tests.patterns.spellings import norm

OP = torch.ops.vllm.flashinfer_trtllm_fused_allreduce_norm.default
WIDTH = 256


def on_two_ranks(x, residual, weight, eps, *options, **named):
    given = dict(zip((each.name for each in OP._schema.arguments[4:]), options, strict=False))
    total, norm_out = 2 * x + residual, (given | named).get("norm_out")
    (residual if norm_out is None else x).copy_(total)
    (x if norm_out is None else norm_out).copy_(norm(total, weight, eps))


LIBRARY = torch.library.Library("vllm", "IMPL")
LIBRARY.impl(OP, on_two_ranks, "CPU", allow_override=True)


def reduced(x, residual, weight, into_new):
    """The normalised sum and the sum, in either of the forms that vLLM uses."""
    out = torch.empty_like(x) if into_new else None
    OP(x, residual, weight, 1e-6, 2, True, True, 64, 1, norm_out=out)
    return (out, x) if into_new else (x, residual)


def between_attentions(x, residual, gain, o, gate_up, down, qkv, into_new):
    x, residual = reduced(F.linear(x, o), residual * 1.5, gain, into_new)
    gate, up = F.linear(x, gate_up).chunk(2, -1)
    x, residual = reduced(F.linear(F.silu(gate) * up, down), residual, gain, into_new)
    return F.linear(x, qkv), residual


def the_linears_fuse(into_new):
    torch.manual_seed(0)
    weights = [torch.randn(n * WIDTH, WIDTH) / WIDTH**0.5 for n in (1, 2, 1, 3)]
    inputs = [torch.randn(3, WIDTH), torch.randn(3, WIDTH), 1 + 0.3 * torch.randn(WIDTH), *weights]
    inputs = [x.bfloat16() for x in inputs]
    backend = RecordingBackend()
    compiled = torch.compile(between_attentions, backend=backend, fullgraph=True)
    for x in inputs[:2]:
        torch._dynamo.mark_dynamic(x, 0)
    found = compiled(*inputs, into_new)
    assert backend.report.counts == {"gated_activation": 1, "fused_linear": 4}, str(backend.report)
    calls = [called_op(node) for node in backend.after[0].graph.nodes if node.op == "call_function"]
    assert calls.count(OP) == 2 and torch.ops.aten.mm.default not in calls
    assert torch.ops.aten.clone.default not in calls
    unfused = between_attentions(*inputs, into_new)
    exact = between_attentions(*(x.double() for x in inputs), into_new)
    for each in zip(found, unfused, exact, strict=True):
        assert_accurate(*each)
    torch.compiler.reset()
