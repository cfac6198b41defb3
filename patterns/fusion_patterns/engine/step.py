"""The base class of all rules, and the variant of it that the built-in rules use."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch._inductor import pattern_matcher as pm
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.fx import GraphModule, Node

from fusion_patterns.engine.rewriter import Rewriter
from fusion_patterns.engine.run import RulePass, Run, register_standalone
from fusion_patterns.engine.target import Target


class FusionPattern(ABC):
    """A rule whose two sides are ordinary PyTorch. Both are traced on `get_inputs()`."""

    @abstractmethod
    def get_inputs(self) -> list[Tensor]:
        """Example arguments for `pattern`. Their sizes do not limit what matches."""

    @abstractmethod
    def pattern(self, *inputs: Any) -> Any:
        """The code to find."""

    @abstractmethod
    def replacement(self, *inputs: Any) -> Any:
        """The code to put in its place."""

    def register(self, pm_pass: pm.PatternMatcherPass) -> None:
        pm.register_replacement(self.pattern, self.replacement, self.get_inputs(), _trace, pm_pass)


def _trace(*args: Any, **kwargs: Any) -> GraphModule:
    traced = pm.fwd_only(*args, **kwargs)
    view_to_reshape(traced)  # As Inductor has done to the graph that the pattern must match.
    return traced


class GraphPattern(FusionPattern):
    """A rule that reads the graph itself, so that one class covers every size and spelling.

    `pattern` is then one example of what it finds. The search starts from each node that calls one
    of `anchors`, and `replacement` does the rest.
    """

    name: ClassVar[str]
    """The pass under which its sites and near misses are reported."""
    anchors: Sequence[Any]
    reads_quantised: ClassVar[bool] = False
    """Whether quantisers and products with 8-bit weights must be raised for it."""
    gives_way: ClassVar[bool] = False
    """Whether a site that does not pay is left to later rules, not kept for them to absorb."""

    @abstractmethod
    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        """Emit new nodes, and return which old nodes they stand for.

        Return `None` for unrelated code. Raise `Refusal` for a near miss.
        """

    def obstacle(self, node: Node, target: Target) -> str | None:
        """Why `node`, the op that `replacement` emitted, cannot run on `target`, even by force."""
        return None

    def objection(self, node: Node, target: Target) -> str | None:
        """Why `node`, the op that `replacement` emitted, does not pay on `target`."""
        return None

    def register(self, pm_pass: pm.PatternMatcherPass) -> None:
        if not isinstance(pm_pass, RulePass):
            register_standalone(self, pm_pass)
            return
        run: Run = pm_pass.run
        if self.anchors:
            anchor = pm.CallFunctionVarArgs(list(self.anchors), users=pm.MULTIPLE)
            pm.register_graph_pattern(anchor, pass_dict=pm_pass)(
                lambda match, *args, **kwargs: run.attempt(self, match.nodes[0])
            )
