"""The base class of every `torch.ops.fusion.*` op, and its registration."""

import contextlib
import dataclasses
import functools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fusion_kernels.cards.card import Card, card_of
from fusion_kernels.runtime import side_by_side
from fusion_kernels.runtime.ambient import isolated, isolated_in_float32
from fusion_kernels.runtime.device_functions import INTERPRETED
from fusion_kernels.runtime.launch import Plan

Empty = Callable[[Sequence[int], torch.dtype], Tensor]
OpT = TypeVar("OpT", bound="Op")

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FP8 = torch.float8_e4m3fn

_LIBRARY = torch.library.Library("fusion", "FRAGMENT")
_MAX_PLANS = 4096
_SCALARS = {type(None), bool, int, float, str, torch.dtype}
plans: dict[tuple[Any, ...], Plan] = {}
_expected: list[int] = []
_foreseen: dict[tuple[Any, ...], int] = {}
"""For each kind of call, the most tokens that it has come with."""
_pdl = os.environ.get("FUSION_PASSES_PDL", "1").strip().lower() not in ("0", "false", "off", "no")


def set_pdl(enabled: bool) -> bool:
    """Turn programmatic dependent launch on or off for later launches; return the old setting.

    A CUDA graph keeps the setting under which it was captured.
    """
    global _pdl
    previous, _pdl = _pdl, enabled
    plans.clear()
    return previous


def expect_tokens(counts: Iterable[int]) -> None:
    """Say that calls will soon come with each of these numbers of tokens, or with none.

    An op's first call then compiles the kernels for the smaller numbers side by side with its own.
    """
    _expected[:] = sorted(counts)
    _foreseen.clear()


class _Parameters(NamedTuple):
    """What a schema says. It is slow to read, and each new number of tokens needs a plan."""

    names: list[str]
    defaults: dict[str, Any]
    lists: list[str]
    tensors: list[str]


@functools.cache
def _parameters(overload: torch._ops.OpOverload) -> _Parameters:
    found = overload._schema.arguments
    return _Parameters(
        names=[p.name for p in found],
        defaults={p.name: p.default_value for p in found if p.has_default_value()},
        lists=[p.name for p in found if isinstance(p.type, torch.ListType)],
        tensors=[p.name for p in found if "Tensor" in str(p.type)],
    )


class Op(ABC):
    """One call of an op. A subclass is a dataclass with a field for each argument in `schema`."""

    schema: ClassVar[str]
    overload: ClassVar[torch._ops.OpOverload]
    run: ClassVar[Callable[..., Any]]
    """The op on positional arguments, without the dispatcher's cost: for use inside other ops."""
    run_into: ClassVar[Callable[..., None]]
    """`run` for a host that owns the results' memory, which is given first, as a list."""
    by_token: ClassVar[tuple[str, ...]] = ()
    """For `expect_tokens`: the arguments with a row for each token, in an op that mutates none."""

    @abstractmethod
    def check(self) -> None:
        """Raise `ValueError` for arguments that the op does not take. Rules ask this too."""

    @abstractmethod
    def outputs(self, empty: Empty) -> Any:
        """Allocate the results, which are always contiguous."""

    @abstractmethod
    def reference(self) -> Any:
        """Compute the results in PyTorch. This defines the op."""

    @abstractmethod
    def launch(self, plan: Plan) -> Any:
        """Compute the results with Triton kernels."""

    @classmethod
    def bind(cls: type[OpT], *args: Any, **kwargs: Any) -> OpT:
        """Gather a call's arguments, with the schema's defaults for those left out."""
        parameters = _parameters(cls.overload)
        values = parameters.defaults | dict(zip(parameters.names, args, strict=False)) | kwargs
        for name in parameters.lists:  # AOTInductor passes None for an empty list.
            if values.get(name, ()) is None:
                values[name] = []
        return cls(**values)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The tensor arguments and their names, in the schema's order."""
        for name in _parameters(self.overload).tensors:
            value = getattr(self, name)
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, Tensor):
                    yield name, item

    def validate(self) -> None:
        """`check`, after making sure that all tensors share a device; errors name the op."""
        (first_name, first), *others = self.tensors()
        try:
            for name, tensor in others:
                if tensor.device != first.device:
                    raise ValueError(
                        f"{name} is on {tensor.device} but {first_name} is on {first.device}"
                    )
            self.check()
        except ValueError as error:
            raise ValueError(f"{self.overload.name()}: {error}") from None


def require(condition: Any, message: str, *details: Any) -> None:
    """Raise `ValueError(message.format(*details))`, with shapes printed as plain lists."""
    if not condition:
        shown = [list(item) if isinstance(item, torch.Size) else item for item in details]
        raise ValueError(message.format(*shown))


def require_float(**dtypes: Tensor | torch.dtype | None) -> None:
    for name, value in dtypes.items():
        dtype = value.dtype if isinstance(value, Tensor) else value
        message = "{} must be bfloat16, float16 or float32, not {}"
        require(dtype is None or dtype in FLOATS, message, name, dtype)


def require_vector(width: int, **vectors: Tensor | None) -> None:
    require_float(**vectors)
    for name, vector in vectors.items():
        if vector is not None:
            message = "{} must have shape [{}], not {}"
            require(vector.shape == (width,), message, name, width, vector.shape)


def widen(x: Tensor) -> Tensor:
    """To the precision of the references' arithmetic: float32, unless given float64."""
    return x if x.dtype == torch.float64 else x.float()


def register(cls: type[OpT]) -> type[OpT]:
    """Define `torch.ops.fusion.<name>` from an `Op` subclass."""

    def fake(*args: Any, **kwargs: Any) -> Any:
        call = cls.bind(*args, **kwargs)
        call.validate()
        _, first = next(call.tensors())
        return call.outputs(lambda shape, dtype: first.new_empty(shape, dtype=dtype))

    reference = functools.partial(reference_of, cls)

    def triton(*args: Any) -> Any:
        tensors: list[Tensor] = []
        key = (cls, _signature(args, tensors))
        plan, index = plans.get(key), tensors[0].get_device()
        if plan is not None and (index < 0 or index == torch._C._cuda_getDevice()):
            return plan.replay(tensors)
        with torch.cuda.device(index) if index >= 0 else contextlib.nullcontext():
            return _record(cls, key, args) if plan is None else plan.replay(tensors)

    def triton_into(outs: list[Tensor], *args: Any) -> None:
        tensors: list[Tensor] = []
        key = (cls, _signature(args, tensors), _signature(outs, tensors))
        plan, index = plans.get(key), tensors[0].get_device()
        if plan is not None and (index < 0 or index == torch._C._cuda_getDevice()):
            plan.replay(tensors)
        elif index < 0 and not INTERPRETED.value:
            for out, result in zip(outs, tree_leaves(reference(*args)), strict=True):
                out.copy_(result)
        else:
            with torch.cuda.device(index) if index >= 0 else contextlib.nullcontext():
                _record(cls, key, args, [out.detach() for out in outs])

    cls.run_into = staticmethod(triton_into)
    on_cpu = triton if INTERPRETED.value else reference
    cls.run = staticmethod(lambda *args: (triton if args[0].is_cuda else on_cpu)(*args))
    name = _LIBRARY.define(cls.schema, tags=[torch.Tag.flexible_layout])
    cls.overload = getattr(torch.ops.fusion, name).default
    _LIBRARY.impl(name, triton, "CUDA")
    _LIBRARY.impl(name, on_cpu, "CPU")
    torch.library.register_fake(cls.overload, fake, lib=_LIBRARY)
    return cls


def reference_of(cls: type[Op], *args: Any) -> Any:
    """The op as it runs on the CPU."""
    call = cls.bind(*args)
    call.validate()
    results = isolated_in_float32(args[0].device, call.reference)
    return tree_map_only(Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), results)


def plan_for(cls: type[Op], args: Sequence[Any]) -> Plan | None:
    """The plan that a call with these arguments has recorded."""
    return plans.get((cls, _signature(args, [])))


def _signature(args: Sequence[Any], tensors: list[Tensor]) -> tuple[Any, ...]:
    """Everything that a plan may depend on. Collects the tensors on the way."""
    key: list[Any] = []
    for arg in args:
        if type(arg) in _SCALARS:  # `isinstance` is slow to say no.
            key.append(arg)
        elif isinstance(arg, Tensor):
            tensors.append(arg)
            key.append((arg.shape, arg.stride(), arg.dtype, arg.get_device(), arg.data_ptr() & 15))
        elif type(arg) is list:
            key.append(_signature(arg, tensors))
        else:
            key.append(arg)
    return tuple(key)


def _detached(arg: Any) -> Any:
    if isinstance(arg, list | tuple):
        return [*map(_detached, arg)]
    return arg.detach() if isinstance(arg, Tensor) else arg


def _rehearse(call: Op, card: Card) -> Any:
    return isolated(call.launch, side_by_side.Rehearsal([x for _, x in call.tensors()], card, _pdl))


def foresee(call: Any, card: Card) -> None:
    """Only smaller batches are foreseen, since a host may keep the larger ones for itself."""
    rows = {name: x for name in call.by_token if (x := getattr(call, name)) is not None}

    def cut(tokens: int) -> Any:
        return dataclasses.replace(call, **{name: x[:tokens] for name, x in rows.items()})

    tokens = len(rows[call.by_token[0]])
    kind = type(call), _signature(list(vars(cut(1)).values()), [])
    known = _foreseen.get(kind, 0)
    _foreseen[kind] = max(known, tokens)
    if counts := [n for n in _expected if known < n <= tokens]:
        with contextlib.suppress(Exception), side_by_side.compiling():
            for count in counts:
                _rehearse(cut(count), card)


def _record(
    cls: type[Op], key: tuple[Any, ...], args: Sequence[Any], outs: Sequence[Tensor] = ()
) -> Any:
    # A plan knows tensors by identity, so one tensor given for two arguments must become two.
    call = cls.bind(*map(_detached, args))
    call.validate()
    inputs = [tensor for _, tensor in call.tensors()]
    card = card_of(inputs[0].device)
    for name, tensor in () if card.has_fp8 or not card.capability else call.tensors():
        message = "{}: {} is {}, which needs sm_89 or later, not {}"
        require(tensor.dtype != FP8, message, cls.overload.name(), name, FP8, card.arch)
    if side_by_side.is_on():
        return _rehearse(call, card)
    is_expected = _expected and cls.by_token and inputs[0].is_cuda
    if is_expected and not torch.cuda.is_current_stream_capturing():  # It may run PyTorch code.
        foresee(call, card)
    plan = Plan(inputs, card, _pdl, outs)
    results = isolated(call.launch, plan)
    for out, result in zip(outs, tree_leaves(results), strict=bool(outs)):
        if out is not result:
            plan.call(Tensor.copy_, out, result)
    plan.finish(results)
    if len(plans) >= _MAX_PLANS:
        plans.clear()
    plans[key] = plan
    return results
