"""The `torch.compile` backend: Inductor, with our passes in its post-grad stage."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch._inductor import config as inductor_config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, GraphModule

from fusion_passes.cache_key import identify
from fusion_passes.compile.constants import specialise_constants
from fusion_passes.compile.joint_attention import RestoreSoftmax, TakeAttention
from fusion_passes.pipeline import Pipeline
from fusion_passes.report import Report, Skip

POST_PASS = "post_grad_custom_post_pass"

log = logging.getLogger("fusion_passes")


class Backend:
    """Pass it to `torch.compile` as `backend=`. `report` covers all that it has compiled."""

    __name__ = "fusion_passes"

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self.report = Report()
        self._uses_cuda_graphs = False

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Any:
        # The stock backend's own reading of `mode` and `options`, with its error messages.
        patches = torch._TorchCompileInductorWrapper(mode, options, None).config
        self._uses_cuda_graphs |= patches.get(
            "triton.cudagraphs", inductor_config.triton.cudagraphs
        )
        if needs_gradients(module):
            reason = "the graph needs gradients; run inference under torch.no_grad()"
            new = Report(skipped=[Skip(name, reason) for name in self.pipeline.selection.names])
            compiled = self.compile(module, inputs, patches)
        else:
            specialise_constants(module, "attention" in self.pipeline.selection.names)
            ours: dict[str, CustomGraphPass] = {
                "joint_custom_pre_pass": TakeAttention(),
                "joint_custom_post_pass": RestoreSoftmax(),
                POST_PASS: self.pipeline,
            }
            for hook, each in ours.items():
                if theirs := patches.get(hook, getattr(inductor_config, hook)):
                    ours[hook] = Chain(theirs, each)
            try:
                compiled = self.compile(module, inputs, {**patches, **ours})
            finally:  # If Dynamo starts over, this attempt must not be counted.
                new = self.pipeline.take_new_reports()
        log.info("%s", new)
        self.report.add(new)
        return compiled

    def compile(self, module: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Any:
        return compile_fx(module, inputs, config_patches=patches)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Backend":
        """Like a function, it is never copied: `generate()` deep-copies its `CompileConfig`."""
        return self

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        if self._uses_cuda_graphs:
            from torch._inductor.cudagraph_trees import reset_cudagraph_trees

            reset_cudagraph_trees()


class Chain(CustomGraphPass):
    """The user's own pass (or list of them), then ours."""

    def __init__(self, theirs: Any, ours: Any) -> None:
        self.passes = [*theirs, ours] if isinstance(theirs, list | tuple) else [theirs, ours]

    def __call__(self, graph: Graph) -> None:
        for each in self.passes:
            each(graph)

    def uuid(self) -> str:
        return " ".join(map(identify, self.passes))


def needs_gradients(module: GraphModule) -> bool:
    """Whether the graph computes a tensor that autograd tracks."""
    computed = [node for node in module.graph.nodes if node.op.startswith("call")]
    values = torch.utils._pytree.tree_leaves([node.meta.get("example_value") for node in computed])
    return any(isinstance(value, torch.Tensor) and value.grad_fn is not None for value in values)


def backend(
    passes: str | Iterable[Any] = ("all",), force: bool = False, strict: bool = False
) -> Backend:
    """A backend that runs `passes`: where they pay, or with `force` wherever they are valid.

    With `strict`, a rule that raises fails the compilation.
    """
    return Backend(Pipeline(passes, force, strict=strict))


default_backend = backend()
"""What `backend="fusion_passes"` stands for."""
