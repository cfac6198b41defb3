"""Rules whose two sides are traced, as Inductor's own are."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch._inductor import pattern_matcher as pm
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._subclasses.functional_tensor import (
    FunctionalTensor,
    FunctionalTensorMode,
    dispatch_functionalize,
)
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode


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


class FunctionalNorms(TorchFunctionMode):
    """`F.rms_norm` adds its epsilon in place when traced, which it does in no compiled graph."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        is_norm = function in (torch.rms_norm, torch.nn.functional.rms_norm)
        if is_norm and not isinstance(args[0], FunctionalTensor):  # The mode may be on twice.
            function = dispatch_functionalize(function, FunctionalTensorMode())
        return function(*args, **kwargs or {})


def trace(*args: Any, **kwargs: Any) -> GraphModule:
    with FunctionalNorms():
        traced = pm.fwd_only(*args, **kwargs)
    view_to_reshape(traced)  # As Inductor has done to the graph that the pattern must match.
    return traced
