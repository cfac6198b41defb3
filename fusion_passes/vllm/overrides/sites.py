"""The places at which vLLM lets a kernel be replaced, each with a check that it is as we know it.

An adapter takes the arguments of what it replaces. It declines a call with a `ValueError`, before
it has written anything, and vLLM's own code then takes that call.
"""

import functools
import importlib
import inspect
import pkgutil
import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fusion_passes.report import Report
from fusion_passes.vllm.hooks import workers

Adapter = Callable[..., Any]
Undo = Callable[[], None]
_PROVIDER = "fusion_passes"


class Unfit(Exception):
    """The installed vLLM lacks the site, or has changed it."""


@dataclass
class Setting:
    device_type: str
    force: bool
    config: Any = None
    """The `VllmConfig`, once its model is loaded."""
    layers: Report = field(default_factory=Report)


@dataclass
class Site(ABC):
    name: str
    adapter: Any

    @abstractmethod
    def install(self, setting: Setting) -> Undo:
        """Changes nothing if it raises `Unfit`."""

    def is_displaced(self) -> bool:
        """Whether vLLM has undone the installation."""
        return False


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise Unfit(f"{path} cannot be loaded: {error}") from None


def _check_parameters(name: str, function: Any, expected: str) -> None:
    if (found := ", ".join(inspect.signature(function).parameters)) != expected:
        raise Unfit(f"{name} takes ({found}), not ({expected})")


def _check_schema(name: str, found: Any, *known: str) -> None:
    def essence(schema: Any) -> Any:
        arguments = [(a.name, str(a.type), a.is_write, a.default_value) for a in schema.arguments]
        return arguments, [str(result.type) for result in schema.returns]

    if all(essence(found) != essence(torch._C.parse_schema(f"op{each}")) for each in known):
        raise Unfit(f"{name} has another schema than we know: {found}")


def _op(name: str) -> Any:
    space, short = name.split("::")
    if (packet := getattr(getattr(torch.ops, space), short, None)) is None:
        raise Unfit(f"this vLLM has no op {name}")
    return packet.default


def _is_real(x: Tensor) -> bool:
    """What is being compiled is left to the passes, and so compile caches stay valid."""
    return not torch.compiler.is_compiling() and type(x) is Tensor


@dataclass
class IrProvider(Site):
    """The first provider of one of vLLM's IR ops."""

    schema: str
    in_place: bool = False

    def is_displaced(self) -> bool:
        """Each new worker sets the priorities anew."""
        op = getattr(_find("vllm.ir.ops"), self.name, None)
        return op is not None and _PROVIDER in op.impls and _PROVIDER not in op.get_priority()

    def install(self, setting: Setting) -> Undo:
        op = _find(f"vllm.ir.ops:{self.name}")
        _check_schema(self.name, _op(f"vllm_ir::{self.name}")._schema, self.schema)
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
class OutOfTree(Site):
    """A subclass of a `CustomOp`, for the layers built from now on. Its adapter gets the layer."""

    parameters: str
    op: tuple[str, str] | None = None
    """The name and the schema of the op that the layer calls."""

    def install(self, setting: Setting) -> Undo:
        registry, stock = _find("vllm.model_executor.custom_op:op_registry_oot"), _find(self.name)
        _check_parameters(stock.__name__, stock.forward_cuda, self.parameters)
        if self.op is not None:
            _check_schema(self.op[0], _op(self.op[0])._schema, self.op[1])
        if stock.__name__ in registry:
            raise Unfit(f"another plugin has replaced {stock.__name__}")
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
class Dispatch(Site):
    """The kernel that PyTorch's dispatcher has for an op."""

    schema: str
    later: str = ""
    """The arguments that a later release has added."""
    pays: Callable[..., bool] | None = None
    """Which calls to take, unless forced. It gets the op's arguments."""

    def install(self, setting: Setting) -> Undo:
        importlib.import_module("vllm._custom_ops")
        op, key, adapter = _op(self.name), setting.device_type.upper(), self.adapter
        longer = self.schema.replace(") ->", f", {self.later}) ->") if self.later else self.schema
        _check_schema(self.name, op._schema, self.schema, longer)
        has_own = torch._C._dispatch_has_kernel_for_dispatch_key(self.name, key)
        theirs: Any = torch.library.get_kernel(op, key) if has_own else None
        pays = None if setting.force else self.pays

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
class Function(Site):
    """A plain function, in each of vLLM's modules that has imported it."""

    parameters: str

    def install(self, setting: Setting) -> Undo:
        theirs, adapter, short = _find(self.name), self.adapter, self.name.partition(":")[2]
        _check_parameters(short, theirs, self.parameters)

        @functools.wraps(theirs)
        def ours(*args: Any, **kwargs: Any) -> Any:
            if args and _is_real(args[0]):
                try:
                    return adapter(*args, **kwargs)
                except ValueError:
                    pass
            return theirs(*args, **kwargs)

        def rebind(old: Any, new: Any) -> None:
            for name, module in list(sys.modules.items()):
                if name.startswith("vllm.") and getattr(module, "__dict__", {}).get(short) is old:
                    setattr(module, short, new)

        rebind(theirs, ours)
        return lambda: rebind(ours, theirs)


@dataclass
class Subclass(Site):
    """A layer class for the model to be built from. `adapter` names what registers it."""

    def install(self, setting: Setting) -> Undo:
        try:
            return _find(self.adapter)()
        except (ImportError, AttributeError) as error:
            raise Unfit(f"the layers are not as we know them: {error}") from None


@dataclass
class Layers(Site):
    """Stand-ins in the loaded model's layers. `adapter` names the function that a pass uses."""

    def install(self, setting: Setting) -> Undo:
        route, device = _find(self.adapter), torch.device(setting.device_type)
        with workers.recording() as stand_ins:
            try:
                setting.layers = route(setting.config, device, setting.force)
            except (ImportError, AttributeError) as error:
                raise Unfit(f"the layers are not as we know them: {error}") from None
            return stand_ins.pop_all().close


class FirstOf(Site):
    """The first of several sites that this vLLM has."""

    def __init__(self, *sites: Site) -> None:
        super().__init__(sites[0].name, sites)

    def is_displaced(self) -> bool:
        return any(site.is_displaced() for site in self.adapter)

    def install(self, setting: Setting) -> Undo:
        for site in self.adapter[:-1]:
            try:
                return site.install(setting)
            except Unfit:
                continue
        return self.adapter[-1].install(setting)
