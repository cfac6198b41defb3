"""The functions that vLLM marks with `eager_break_during_capture`.

They read the step, keep the caches and write their results into arguments. So a trace need not look
into them, and a check must not run them.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

from torch import nn
from vllm.compilation import breakable_cudagraph

_HOME = breakable_cudagraph.__file__


def _marked(values: Iterable[Any]) -> set[FunctionType]:
    """One that may return something is left out, since nothing says what."""
    return {
        x
        for x in values
        if type(x) is FunctionType
        and x.__code__.co_filename == _HOME
        and x.__code__.co_freevars == ("fn",)
        and inspect.signature(x).return_annotation in (None, "None")
    }


@functools.lru_cache(maxsize=1)
def _functions(modules: int) -> set[FunctionType]:
    """`modules` is the number of those imported, for the cache."""
    homes = [x for name, x in list(sys.modules.items()) if x and name.startswith("vllm.")]
    return _marked(x for home in homes for x in vars(home).values())


@contextlib.contextmanager
def diverted(layer: nn.Module, instead: Callable[..., None]) -> Iterator[None]:
    """A call of a marked function goes to `instead(function, *args, **kwargs)`, by any name."""
    classes = {each for module in layer.modules() for each in type(module).__mro__}
    methods = _marked(x for each in classes for x in vars(each).values())
    with contextlib.ExitStack() as undo:
        for function in methods | _functions(len(sys.modules)):
            (cell,) = function.__closure__ or ()
            undo.callback(setattr, cell, "cell_contents", cell.cell_contents)
            cell.cell_contents = functools.partial(instead, function)
        yield
