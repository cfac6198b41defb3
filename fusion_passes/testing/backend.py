"""A backend that keeps each graph from before and after the passes, and generates no code."""

from collections.abc import Iterable, Sequence
from typing import Any

from functorch.compile import make_boxed_func
from torch.fx import Graph, GraphModule, Node

from fusion_kernels.cards.card import Card
from fusion_passes.compile.backend import POST_PASS, Backend
from fusion_passes.compile.dry_run import copy_of, without_code
from fusion_passes.pipeline import Pipeline


class RecordingBackend(Backend):
    """Runs each rewritten graph op by op. Unlike `backend()`, it is forced and strict by default.

    `card` is the GPU to decide for when `force` is off, such as `"sm_90"` or `"A100"`.
    """

    def __init__(
        self,
        passes: str | Iterable[Any] = ("all",),
        force: bool = True,
        card: Card | str | None = None,
        strict: bool = True,
    ) -> None:
        super().__init__(Pipeline(passes, force, card, strict))
        self.before: list[GraphModule] = []
        self.after: list[GraphModule] = []

    def compile(self, module: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Any:
        if POST_PASS not in patches:
            return module.forward

        def watch(graph: Graph) -> None:
            self.before.append(copy_of(graph))
            patches[POST_PASS](graph)
            graph.lint()
            self.after.append(copy_of(graph))

        return without_code(
            module, inputs, patches, watch, lambda: make_boxed_func(self.after[-1].forward)
        )

    @property
    def reasons(self) -> set[tuple[str, str]]:
        """The pass and the reason of each near miss."""
        return {(skip.pass_name, skip.reason) for skip in self.report.skipped}

    def calls(self, target: Any) -> list[Node]:
        """The calls of an op in the latest rewritten graph."""
        return self.after[-1].graph.find_nodes(op="call_function", target=target)
