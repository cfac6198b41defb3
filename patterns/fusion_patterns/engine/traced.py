"""Rules whose two sides are traced, as Inductor's own are."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor
from torch._inductor import pattern_matcher as pm
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.fx import GraphModule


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
        pm.register_replacement(self.pattern, self.replacement, self.get_inputs(), trace, pm_pass)


def trace(*args: Any, **kwargs: Any) -> GraphModule:
    traced = pm.fwd_only(*args, **kwargs)
    view_to_reshape(traced)  # As Inductor has done to the graph that the pattern must match.
    return traced
