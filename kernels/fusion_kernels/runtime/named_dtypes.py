"""Passing dtypes by name under AOTInductor, for a torch that would pass the wrong ones.

The proxy executor of torch 2.11 reads a package's code for a dtype as c10's, so that float16
arrives as float32. Packages therefore call a twin in `torch.ops.fusion_named`, which takes strings.
"""

import functools
from typing import Any

import torch
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_map_only

from fusion_kernels.runtime.op import Op

_LIBRARY = torch.library.Library("fusion_named", "FRAGMENT")
_MISREADS_DTYPES = torch.__version__ < "2.14"


def install(op: type[Op]) -> None:
    if "ScalarType" not in op.schema or not _MISREADS_DTYPES:
        return
    from torch._inductor import lowering  # It takes a second, which a newer torch is spared.

    overload, parameters = op.overload, op.overload._schema.arguments
    dtypes = [each.name for each in parameters if "ScalarType" in str(each.real_type)]

    def call(*args: Any) -> Any:
        bound = op.bind(*args)
        given = {each.name: getattr(bound, each.name) for each in parameters}
        return overload(**given | {key: getattr(torch, given[key]) for key in dtypes if given[key]})

    name = _LIBRARY.define(op.schema.replace("ScalarType", "str"), tags=overload.tags)
    twin = getattr(torch.ops.fusion_named, name).default
    for device in ("CUDA", "CPU"):
        _LIBRARY.impl(name, call, device)
    torch.library.register_fake(twin, call, lib=_LIBRARY)

    usual, by_name = lowering.lowerings[overload], lowering.fallback_handler(twin)

    def lower(*args: Any, **kwargs: Any) -> Any:
        if not V.graph.aot_mode:
            return usual(*args, **kwargs)
        args, kwargs = tree_map_only(torch.dtype, _name_of, (args, kwargs))
        return by_name(*args, **kwargs)

    lowering.lowerings[overload] = functools.wraps(usual)(lower)


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
