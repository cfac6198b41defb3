"""Calling our ops from Inductor's generated code at a smaller host cost.

Without CUDA graphs a decode step waits for the host. Most of an op's cost there is PyTorch's
dispatcher and reading every tensor's layout to find the plan. Inductor knows those layouts when it
writes the call, so the call can name its plan by a hash of them.
"""

import functools
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._inductor.codegen.custom_extern_kernel_codegen import (
    CUSTOM_EXTERN_KERNEL_CODEGEN,
    CustomCodegen,
)
from torch._inductor.codegen.wrapper import ExternKernelAllocLine
from torch._inductor.virtualized import V

from fusion_kernels.runtime import named_dtypes
from fusion_kernels.runtime.device_functions import INTERPRETED
from fusion_kernels.runtime.fences import write_fence
from fusion_kernels.runtime.op import Op, plan_for, plans

_OURS: set[Any] = set()


@dataclass
class _Operand:
    """One of Inductor's buffers, as an argument of a call."""

    buffer: Any

    @property
    def layout(self) -> tuple[Any, ...]:
        return (*self.buffer.get_size(), *self.buffer.get_stride())


def _write_call(op: type[Op], node: Any, writeline: Callable[[Any], None]) -> None:
    args, kwargs = node.unflatten_args([*map(_Operand, node.inputs)], node.constant_args)
    call, operands = op.bind(*args, **{**node.kwargs, **kwargs}), []

    def literal(argument: Any) -> Any:
        if isinstance(argument, _Operand):
            operands.append(argument)
            return ...
        if isinstance(argument, list | tuple):
            return tuple(map(literal, argument))
        return str(argument).encode() if isinstance(argument, torch.dtype) else argument

    template = tuple(literal(getattr(call, p.name)) for p in op.overload._schema.arguments)
    has_kernel = operands[0].buffer.get_device().type == "cuda" or INTERPRETED.value
    if not has_kernel or V.graph.cpp_wrapper or V.graph.fx_wrapper or not _is_literal(template):
        writeline(ExternKernelAllocLine(V.graph.wrapper_code, node))
        return
    facts = [(each.buffer.get_dtype(), each.buffer.get_size(), each.layout) for each in operands]
    site = hashlib.sha256(repr((op.schema, template, facts)).encode()).hexdigest()[:32]
    symbolic = tuple(
        index
        for index, each in enumerate(operands)
        if any(sympy.sympify(size).free_symbols for size in each.layout)
    )
    tensors = ", ".join(each.buffer.codegen_reference() for each in operands)
    arguments = f"{site!r}, [{tensors}], {symbolic}, {repr(template).replace('Ellipsis', '...')}"
    writeline(f"{node.get_name()} = {node.python_kernel_name}.at_site({arguments})")


def _is_literal(item: Any) -> bool:
    if isinstance(item, tuple):
        return all(map(_is_literal, item))
    is_finite = isinstance(item, float) and abs(item) < float("inf")
    return is_finite or item is ... or isinstance(item, int | str | bytes | None)


def _filled(item: Any, tensors: Iterator[Tensor]) -> Any:
    """The arguments that a template stands for."""
    if isinstance(item, tuple):
        return [_filled(each, tensors) for each in item]
    if isinstance(item, bytes):
        return getattr(torch, item.decode().removeprefix("torch."))
    return next(tensors) if item is ... else item


def _caller(op: type[Op]) -> Callable[..., Any]:
    def at_site(site: str, tensors: list[Tensor], symbolic: tuple[int, ...], template: Any) -> Any:
        """Generated code has made the tensors' device current."""
        key = (
            site,
            tensors[0].get_device(),
            *[tensor.data_ptr() & 15 for tensor in tensors],
            *[(tensors[index].shape, tensors[index].stride()) for index in symbolic],
        )
        if (plan := plans.get(key)) is not None:
            return plan.replay(tensors)
        args = _filled(template, iter(tensors))
        results = op.run(*args)
        if (plan := plan_for(op, args)) is not None:
            plans[key] = plan
        return results

    return at_site


def install(*ops: type[Op]) -> None:
    for op in ops:
        op.overload.at_site = _caller(op)  # type: ignore[attr-defined]
        _write_with(op.overload, functools.partial(_write_call, op))
        _declare(op)
        named_dtypes.install(op)


def _declare(op: type[Op]) -> None:
    """At an op that it does not know, Inductor 2.11 prints the operands for a log that is off.

    That repeats all that they are computed from, in a time exponential in the layers.
    """
    if torch.__version__ < "2.14":
        from torch._inductor import lowering

        lowering.make_fallback(op.overload, warn=False)


def install_function(overload: Any, function: Callable[..., Any]) -> None:
    """For an op that is a plain function: skip the dispatcher, and give it every argument."""

    def write_call(node: Any, writeline: Callable[[Any], None]) -> None:
        if V.graph.cpp_wrapper or V.graph.fx_wrapper:
            writeline(ExternKernelAllocLine(V.graph.wrapper_code, node))
            return
        given = node.codegen_args()  # This also completes `node.kwargs`.
        others = overload._schema.arguments[len(given) :]
        values = (node.kwargs.get(each.name, each.default_value) for each in others)
        arguments = ", ".join([*given, *map(V.graph.wrapper_code.val_to_arg_str, values)])
        writeline(f"{node.get_name()} = {node.python_kernel_name}.function({arguments})")

    overload.function = function
    _write_with(overload, write_call)


def _write_with(overload: Any, write_call: Callable[[Any, Callable[[Any], None]], None]) -> None:
    def write(node: Any, writeline: Callable[[Any], None]) -> None:
        write_call(node, writeline)
        write_fence(node, writeline, lambda other: getattr(other, "op_overload", None) in _OURS)

    _OURS.add(overload)
    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{overload}"] = CustomCodegen(python=write)
