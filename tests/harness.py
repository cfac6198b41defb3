"""Running our passes in tests, with or without Inductor's code generation."""

import copy

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.utils._pytree import tree_leaves, tree_map_only

from fusion_passes.compile_backend import POST_PASS
from fusion_passes.dry_run import DryRunBackend
from fusion_passes.pipeline import Pipeline
from tools.accuracy import assert_accurate

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
POINTWISE = ["all", "-fused_linear"]


def randn(*shape, dtype=torch.bfloat16, scale=1.0):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def indices(values, dtype=torch.int64):
    return torch.tensor(values, device=DEVICE, dtype=dtype)


def as_float64(tree):
    return tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, tree)


def copy_of(graph):
    """A module that runs `graph` as it is now."""
    twin = torch.fx.Graph()
    twin.output(twin.graph_copy(graph, {}))
    return torch.fx.GraphModule(graph.owning_module, twin)


class _Watch(CustomGraphPass):
    def __init__(self, inner, backend):
        self.inner, self.backend = inner, backend

    def __call__(self, graph):
        self.backend.before.append(copy_of(graph))
        self.inner(graph)
        graph.lint()
        self.backend.after.append(copy_of(graph))

    def uuid(self):
        return None


def _plain(inputs):
    """As Inductor gets them: a tensor subclass, such as torchao's weights, gives its parts."""
    return [
        part
        for x in inputs
        for part in (
            _plain(getattr(x, name) for name in x.__tensor_flatten__()[0])
            if hasattr(x, "__tensor_flatten__")
            else [x]
        )
    ]


class Interpreting(DryRunBackend):
    """Keeps each graph from before and after our passes, and runs the latter op by op."""

    def __init__(self, passes=("all",), force=True, card=None):
        super().__init__(Pipeline(passes, force, card))
        self.before, self.after = [], []

    def compile(self, module, inputs, patches):
        super().compile(module, inputs, {**patches, POST_PASS: _Watch(patches[POST_PASS], self)})
        rewritten = self.after[-1]
        assert len(rewritten.graph.find_nodes(op="placeholder")) == len(_plain(inputs))
        return lambda *args: rewritten.forward(*_plain(args))

    @property
    def reasons(self):
        return {(skip.pass_name, skip.reason) for skip in self.report.skipped}

    def calls(self, target):
        return self.after[-1].graph.find_nodes(op="call_function", target=target)


def check(function, *inputs, passes=POINTWISE, dynamic=False, backend=None):
    """Rewrite `function`, and check its results and its inputs afterwards by the accuracy rule."""
    backend = backend or Interpreting(passes)
    compiled = torch.compile(function, backend=backend, dynamic=dynamic, fullgraph=True)
    runs = []
    for run, arguments in ((compiled, inputs), (function, inputs), (function, as_float64(inputs))):
        arguments = copy.deepcopy(arguments)
        runs.append(tree_leaves((run(*arguments), arguments)))
    for fused, unfused, exact in zip(*runs, strict=True):
        if fused.is_floating_point():
            assert_accurate(fused, unfused, exact)
        else:
            assert torch.equal(fused, unfused)
    assert not any("the rule raised" in skip.reason for skip in backend.report.skipped)
    return backend
