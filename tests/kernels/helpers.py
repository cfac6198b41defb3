import torch
from torch.utils._pytree import tree_leaves

from fusion_kernels.cards.card import card_of
from fusion_kernels.runtime.launch import Plan
from fusion_passes.testing import as_float64
from fusion_passes.testing.accuracy import assert_accurate
from tests.harness import DEVICE, randn

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def far_apart(rows, width, stride=2**30):
    """Rows whose offsets pass 2**31, in memory that is otherwise never touched."""
    storage = torch.empty((rows - 1) * stride + width, dtype=torch.bfloat16, device=DEVICE)
    return storage.as_strided((rows, width), (stride, 1)).copy_(randn(rows, width))


def launch(op, config, *args, **kwargs):
    """Run an op's kernels with chosen launch settings."""
    call = op.bind(*args, **kwargs)
    call.validate()
    inputs = [tensor for _, tensor in call.tensors()]
    return call.launch(Plan(inputs, card_of(inputs[0].device), pdl=True), config)


def check_op(op, *args, config=None, **kwargs):
    """Compare the kernel, on its first call and on a replay, with the reference in float64."""
    if config is None:
        results, again = (tree_leaves(op.overload(*args, **kwargs)) for _ in range(2))
    else:
        results, again = (tree_leaves(launch(op, config, *args, **kwargs)) for _ in range(2))
    rounded = tree_leaves(op.bind(*args, **kwargs).reference())
    wide = {name: value for name, value in kwargs.items() if name != "out_dtype"}
    exact = tree_leaves(op.bind(*as_float64(args), **as_float64(wide)).reference())
    for result, repeat, unfused, truth in zip(results, again, rounded, exact, strict=True):
        assert result.is_contiguous()
        assert torch.equal(result, repeat)
        assert_accurate(result, unfused, truth)
    return results
