"""Stopping a trace at any use of a stream or an event, which its graph would lose."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn
from unittest import mock

import torch

from fusion_passes.vllm.layers.attributes import Attributes
from fusion_passes.vllm.layers.calls import Declined


def decline(*args: Any, **kwargs: Any) -> NoReturn:
    raise Declined("it orders work between streams")


class _Tripwire:
    __getattr__ = __enter__ = __exit__ = decline


TRIPWIRE = _Tripwire()
"""In place of a layer's streams and events, since the methods of `torch.Event` take no patch."""


@contextlib.contextmanager
def forbidden(attributes: Attributes) -> Iterator[None]:
    with (
        mock.patch.object(torch.cuda, "set_stream", decline),
        mock.patch.object(torch.accelerator, "set_stream", decline),
        mock.patch.object(torch.cuda.Event, "record", decline, create=True),
        mock.patch.object(torch.cuda.Event, "wait", decline, create=True),
        attributes.replaced((torch.Event, torch.Stream), TRIPWIRE),
    ):
        yield
