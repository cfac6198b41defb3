"""Launch plans: decide once per input signature, then replay at a small host cost.

Checking arguments, choosing block sizes and going through Triton's dispatcher take several times
longer than the launch. An op therefore describes its work to a `Plan`, which does the work and
records it. Later calls with the same shapes, strides, dtypes and alignment replay the record.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor
from triton import JITFunction

from fusion_kernels.cards.card import Card
from fusion_kernels.runtime.ambient import isolated, isolated_in_float32

Step = Callable[[list[Any]], None]


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


class Plan:
    """The allocations and launches of one op call.

    Steps may only mention the call's inputs and tensors that came from `empty`, `view` or `call`:
    those are the ones that a replay can find again. `outs` is the caller's memory for the results.
    """

    def __init__(
        self, inputs: Sequence[Tensor], card: Card, pdl: bool, outs: Sequence[Tensor] = ()
    ) -> None:
        self.card = card
        self.pdl = pdl and card.has_pdl
        self._device = inputs[0].device
        self._recorded = [*inputs, *outs]
        self._outs = list(outs)
        self._steps: list[Step] = []
        self._results: list[int] = []
        self._pack: Callable[[list[Tensor]], Any] = tuple

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocate a contiguous tensor, unless the next of `outs` will do."""
        if self._outs:
            out = self._outs.pop(0)
            if out.shape == tuple(shape) and out.dtype == dtype and out.is_contiguous():
                return out
        tensor = torch.empty(tuple(shape), dtype=dtype, device=self._device)
        size, strides, device = tuple(shape), tensor.stride(), self._device
        if device.type == "cuda":
            allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
            self._steps.append(lambda live: live.append(allocate(size, strides, dtype)))
        else:
            self._steps.append(
                lambda live: live.append(torch.empty(size, dtype=dtype, device=device))
            )
        self._recorded.append(tensor)
        return tensor

    def call(self, function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Run ordinary PyTorch code, whose result's layout depends only on its inputs' layout."""
        slots = [self._slot(tensor) for tensor in tensors]
        run: Callable[..., Tensor] = isolated
        if any(tensor.dtype == torch.float32 for tensor in tensors):
            run = functools.partial(isolated_in_float32, self._device)
        self._steps.append(lambda live: live.append(run(function, *[live[i] for i in slots])))
        self._recorded.append(run(function, *tensors))
        return self._recorded[-1]

    def view(self, base: Tensor, part: Tensor) -> Tensor:
        """Let kernels be given `part`, a view of `base`. On a GPU a replay needs no tensor."""
        slot, offset = self._slot(base), part.storage_offset() - base.storage_offset()
        if self._device.type == "cuda":
            size = offset * base.itemsize
            self._steps.append(lambda live: live.append(_Address(live[slot].data_ptr() + size)))
            self._recorded.append(part)
            return part
        layout = part.shape, part.stride()
        return self.call(lambda x: x.as_strided(*layout, x.storage_offset() + offset), base)

    def free(self, tensor: Tensor) -> None:
        """Give a scratch tensor's memory back before the op ends."""
        slot = self._slot(tensor)
        self._steps.append(lambda live: live.__setitem__(slot, None))
        self._recorded[slot] = self._recorded[slot].new_empty(0)

    def kernel(self, kernel: Any, programs: int, overlap: bool = True, /, **arguments: Any) -> None:
        """Launch `programs` instances of a Triton kernel that has a `PDL` parameter.

        Without `overlap` it starts after its predecessor, but its successor may still start early.
        """
        if programs == 0:
            return
        arguments |= self._options(overlap)
        _hash_callees_first(kernel)
        compiled = self._first_launch(kernel, programs, arguments)
        values = [arguments[name] for name in kernel.arg_names]
        pointers = [(i, self._slot(v)) for i, v in enumerate(values) if isinstance(v, Tensor)]
        template = [None if isinstance(value, Tensor) else value for value in values]
        if self._device.type == "cuda" and compiled is not None:
            self._steps.append(_direct(compiled, programs, self._device.index, template, pointers))
        else:
            self._steps.append(_interpreted(kernel, programs, template, pointers))

    def prepare(self, kernel: Any, /, **arguments: Any) -> None:
        """Compile a kernel that only a later, larger call launches, so that it will not stall."""
        _hash_callees_first(kernel)
        self._compile(kernel, arguments | self._options(overlap=True))

    def finish(self, results: Tensor | Sequence[Tensor] | None) -> None:
        """Note what the op returns, and let go of the recorded call's tensors."""
        if results is None:
            self._pack = lambda found: None
        elif isinstance(results, Tensor):
            self._results, self._pack = [self._slot(results)], lambda found: found[0]
        else:
            self._results = [self._slot(result) for result in results]
            self._pack = list if isinstance(results, list) else tuple
        self._recorded.clear()
        self._outs.clear()

    def replay(self, live: list[Any]) -> Any:
        """Repeat the recorded call on the tensors in `live`, with their device current."""
        for step in self._steps:
            step(live)
        return self._pack([live[slot] for slot in self._results])

    def _options(self, overlap: bool) -> dict[str, bool]:
        # The kernels are timed with fused multiply-adds, which Triton 3.10 is to turn off.
        options = {"PDL": self.pdl, "enable_fp_fusion": True}
        return options | {"launch_pdl": True} if self.pdl and overlap else options

    def _first_launch(self, kernel: Any, programs: int, arguments: dict[str, Any]) -> Any:
        return kernel[(programs,)](**arguments)

    def _compile(self, kernel: Any, arguments: dict[str, Any]) -> None:
        if self._device.type == "cuda":
            kernel.warmup(grid=(1,), **arguments)

    def _slot(self, tensor: Tensor) -> int:
        for slot, known in enumerate(self._recorded):
            if known is tensor:
                return slot
        raise LookupError("a launch used a tensor that its plan did not make")


def _hash_callees_first(function: Any) -> None:
    """Give a kernel the same key in Triton's cache in every process.

    Triton mixes a callee's constants into the key only if it has hashed that callee before.
    """
    if isinstance(function, JITFunction) and function.hash is None:
        for name in set(function.fn.__code__.co_names) - {function.__name__}:  # As in `tl.load`.
            _hash_callees_first(function.__globals__.get(name))
        function.cache_key  # noqa: B018


class _Address(int):
    data_ptr = int.__int__


def _direct(
    compiled: Any, programs: int, device: int, template: list[Any], pointers: list[tuple[int, int]]
) -> Step:
    """Call the compiled kernel's launcher, as Inductor's generated code does."""
    run, current_stream = compiled.run, torch._C._cuda_getCurrentRawStream
    head = [compiled.function, compiled.packed_metadata, None, None, None]
    scratch = (getattr(run, f"{kind}_scratch_size", None) for kind in ("global", "profile"))
    if triton.__version__.startswith("3.6.") and all(size == 0 for size in scratch):
        head[1:1] = run.launch_cooperative_grid, run.launch_pdl, None, None
        run = run.launch  # The Python around it would only allocate scratch memory.
    template = [*head, *template]
    pointers = [(index + len(head), slot) for index, slot in pointers]

    def step(live: list[Any]) -> None:
        values = template.copy()
        for index, slot in pointers:
            values[index] = live[slot].data_ptr()
        run(programs, 1, 1, current_stream(device), *values)

    return step


def _interpreted(
    kernel: Any, programs: int, template: list[Any], pointers: list[tuple[int, int]]
) -> Step:
    def step(live: list[Any]) -> None:
        values = template.copy()
        for index, slot in pointers:
            values[index] = live[slot]
        kernel[(programs,)](*values)

    return step
