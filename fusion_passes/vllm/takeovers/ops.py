"""Takeovers of one op for the whole process, one class for each of vLLM's extension points.

An adapter takes the arguments of what it replaces. It declines a call with a `ValueError`, before
it has written anything, and vLLM's own code then takes that call.
"""

import functools
import importlib
import pkgutil
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusion_passes.vllm.known import unknown_signature
from fusion_passes.vllm.takeovers.takeover import Place, Stage, Takeover, Undo

_PROVIDER = "fusion_passes"
_REGISTRY = "vllm.model_executor.custom_op:op_registry_oot"


@dataclass
class _OpTakeover(Takeover):
    name: str
    adapter: Any
    stage = Stage.NO_MODEL


def _missing(path: str) -> str | None:
    try:
        pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        return f"{path} cannot be loaded: {error}"
    return None


def _op(name: str) -> Any:
    space, short = name.split("::")
    return getattr(getattr(getattr(torch.ops, space), short, None), "default", None)


def _unknown_op(name: str, *schemas: str) -> str | None:
    def essence(schema: Any) -> Any:
        arguments = [(a.name, str(a.type), a.is_write, a.default_value) for a in schema.arguments]
        return arguments, [str(result.type) for result in schema.returns]

    if (op := _op(name)) is None:
        return f"this vLLM has no op {name}"
    if all(essence(op._schema) != essence(torch._C.parse_schema(f"op{x}")) for x in schemas):
        return f"{name} has another schema than we know: {op._schema}"
    return None


def _is_real(x: Tensor) -> bool:
    """What is being compiled is left to the passes, and so compile caches stay valid."""
    return not torch.compiler.is_compiling() and type(x) is Tensor


@dataclass
class IrProvider(_OpTakeover):
    """The first provider of one of vLLM's IR ops."""

    schema: str
    in_place: bool = False

    def is_displaced(self) -> bool:
        """Each new worker sets the priorities anew."""
        op = getattr(importlib.import_module("vllm.ir.ops"), self.name, None)
        return op is not None and _PROVIDER in op.impls and _PROVIDER not in op.get_priority()

    def unsupported(self, place: Place) -> str | None:
        reason = _missing(f"vllm.ir.ops:{self.name}")
        return reason or _unknown_op(f"vllm_ir::{self.name}", self.schema)

    def install(self, place: Place) -> Undo:
        op = pkgutil.resolve_name(f"vllm.ir.ops:{self.name}")
        earlier, adapter = op.get_priority() or ["native"], self.adapter
        others, native = [op.impls[name] for name in earlier], op.impls["native"].impl_fn

        @functools.wraps(native)
        def provide(*args: Any, **kwargs: Any) -> Any:
            try:
                return adapter(*args, **kwargs)
            except ValueError:
                theirs = next(each for each in others if each.supports_args(*args, **kwargs))
                return theirs.func_impl_fn(*args, **kwargs)

        @functools.wraps(native)
        def supports(*args: Any, **kwargs: Any) -> bool:
            return bool(args) and _is_real(args[0])

        def undo() -> None:
            op.set_default([name for name in op.get_priority() if name != _PROVIDER])
            del op.impls[_PROVIDER]

        op._priority_impls = []  # vLLM warns of a provider that comes after the priorities.
        op.register_impl(_PROVIDER, supports_args=supports, inplace=self.in_place)(provide)
        op.set_default([_PROVIDER, *earlier])
        return undo


@dataclass
class OutOfTree(_OpTakeover):
    """A subclass of a `CustomOp`, for the layers built from now on. Its adapter gets the layer."""

    parameters: str
    op: tuple[str, str] | None = None
    """The name and the schema of the op that the layer calls."""

    def unsupported(self, place: Place) -> str | None:
        if reason := _missing(self.name):
            return reason
        stock = pkgutil.resolve_name(self.name)
        if stock.__name__ in pkgutil.resolve_name(_REGISTRY):
            return f"another plugin has replaced {stock.__name__}"
        reason = unknown_signature(stock.forward_cuda, self.parameters)
        return reason or (_unknown_op(*self.op) if self.op else None)

    def install(self, place: Place) -> Undo:
        registry, stock = pkgutil.resolve_name(_REGISTRY), pkgutil.resolve_name(self.name)
        subclass, adapter = _subclass(stock), self.adapter

        def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
            x, theirs = args[0] if args else next(iter(kwargs.values())), layer._forward_method
            if _is_real(x) and _is_dispatched(layer, theirs):
                try:
                    return adapter(layer, *args, **kwargs)
                except ValueError:
                    pass
            return theirs(*args, **kwargs)

        def undo() -> None:
            del subclass.forward, registry[stock.__name__]

        stock.register_oot(subclass)
        subclass.name, subclass.forward = stock.name, forward  # `custom_ops` goes by the name.
        return undo


def _is_dispatched(layer: Any, method: Any) -> bool:
    """Whether `method` is one that the layer's class defines, perhaps compiled."""
    method = getattr(method, "_torchdynamo_orig_callable", method)
    defined = getattr(type(layer), getattr(method, "__name__", ""), None)
    return getattr(method, "__func__", method) is defined


@functools.cache
def _subclass(stock: type) -> Any:
    return type(stock.__name__, (stock,), {"__module__": __name__})


@dataclass
class Dispatch(_OpTakeover):
    """The kernel that PyTorch's dispatcher has for an op."""

    schema: str
    later: str = ""
    """The arguments that a later release has added."""
    pays: Callable[..., bool] | None = None
    """Which calls to take, unless forced. It gets the op's arguments."""

    def unsupported(self, place: Place) -> str | None:
        importlib.import_module("vllm._custom_ops")
        longer = self.schema.replace(") ->", f", {self.later}) ->") if self.later else self.schema
        return _unknown_op(self.name, self.schema, longer)

    def install(self, place: Place) -> Undo:
        op, key, adapter = _op(self.name), place.device.type.upper(), self.adapter
        has_own = torch._C._dispatch_has_kernel_for_dispatch_key(self.name, key)
        theirs: Any = torch.library.get_kernel(op, key) if has_own else None
        pays = None if place.force else self.pays

        def kernel(keys: Any, *args: Any) -> Any:
            try:
                if pays is None or pays(*args):
                    return adapter(*args)
            except ValueError:
                if theirs is None:
                    raise
            return theirs.call_boxed(keys, *args)

        library = torch.library.Library(op.namespace, "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(op, kernel, key, with_keyset=True, allow_override=True)
        return library._destroy


@dataclass
class Function(_OpTakeover):
    """A plain function, in its own module and in those that import it by name."""

    parameters: str
    importers: tuple[str, ...]

    def unsupported(self, place: Place) -> str | None:
        reason = _missing(self.name)
        return reason or unknown_signature(pkgutil.resolve_name(self.name), self.parameters)

    def install(self, place: Place) -> Undo:
        theirs, adapter = pkgutil.resolve_name(self.name), self.adapter
        home, _, short = self.name.partition(":")

        @functools.wraps(theirs)
        def ours(*args: Any, **kwargs: Any) -> Any:
            if args and _is_real(args[0]):
                try:
                    return adapter(*args, **kwargs)
                except ValueError:
                    pass
            return theirs(*args, **kwargs)

        def rebind(old: Any, new: Any) -> None:
            for module in map(sys.modules.get, (home, *self.importers)):
                if getattr(module, short, None) is old:
                    setattr(module, short, new)

        rebind(theirs, ours)
        return lambda: rebind(ours, theirs)


class FirstOf(Takeover):
    """The first of several takeovers that this vLLM supports."""

    stage = Stage.NO_MODEL

    def __init__(self, *choices: Takeover) -> None:
        self.choices = choices

    def is_displaced(self) -> bool:
        return any(each.is_displaced() for each in self.choices)

    def unsupported(self, place: Place) -> str | None:
        reasons = [each.unsupported(place) for each in self.choices]
        return reasons[-1] if all(reasons) else None

    def install(self, place: Place) -> Undo:
        return next(each for each in self.choices if not each.unsupported(place)).install(place)
