"""Keeping a step's Python frames in one chunk of CPython's stack.

A call that crosses the end of a 16 KiB chunk maps the next one and unmaps it on return. Where that
end falls inside a layer, a prefill does so many times over. Our stand-ins add frames and so move
it, which can cost more than they save.
"""

import functools
from collections.abc import Callable
from typing import Any

_SLOTS = 9000
"""A frame of 72 KB gets a chunk of 128 KiB, and leaves the rest to the calls that it makes."""


def with_room(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=_SLOTS)
    return functools.update_wrapper(call, function)
