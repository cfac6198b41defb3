"""The kernels that Triton would compile for a call on Hopper, found without a GPU."""

import torch

from fusion_kernels.cards.card import HOPPER
from fusion_kernels.runtime.launch import Plan


def specialised(value):
    """What Triton compiles into a kernel of an argument that is no constant."""
    if isinstance(value, tuple):
        return tuple(map(specialised, value))
    if isinstance(value, int):
        return value == 1, value % 16 == 0
    return (value.dtype, value.data_ptr() % 16 == 0) if isinstance(value, torch.Tensor) else value


def variant(kernel, arguments):
    free = vars(kernel).get("kwargs", vars(kernel)).get("do_not_specialize") or ()
    fixed = (
        (name, specialised(x) if name in kernel.arg_names and name.islower() else x)
        for name, x in arguments.items()
        if name not in free or isinstance(x, tuple)
    )
    return kernel.__name__, repr(sorted(fixed))


def variants(call):
    found = set()

    class Noting(Plan):
        def _compile(self, kernel, arguments):
            found.add(variant(kernel, arguments))

        def _first_launch(self, kernel, programs, arguments):
            self._compile(kernel, arguments)

    call.launch(Noting([tensor for _, tensor in call.tensors()], HOPPER, pdl=True))
    return found


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")
