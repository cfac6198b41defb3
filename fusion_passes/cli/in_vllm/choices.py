"""vLLM's choices of kernels, on which the answer depends, and the checks that need the GPU."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

from torch import nn
from vllm.compilation.passes.fusion import allreduce_rms_fusion
from vllm.utils.flashinfer import has_flashinfer

from fusion_passes.vllm.takeovers import four_bit_experts
from fusion_patterns.idioms.quant import packed

_ALL_REDUCE = (
    "vLLM fuses all-reduces with norms if FlashInfer can set that up between your cards. "
    "This assumes that it can."
)
_PACKING = (
    "A 4-bit product stays fused only if it agrees with vLLM's on the GPU, as the graph is "
    "compiled. This assumes that it does."
)
_EXPERTS = (
    "4-bit experts are taken only if they agree with vLLM's on the GPU, once the model is loaded. "
    "This assumes that they do."
)


@contextlib.contextmanager
def granted(notes: list[str]) -> Iterator[None]:
    """Each check that only a GPU can make succeeds, and a note says so."""

    def grant(note: str, answer: Any) -> Any:
        def check(*args: Any, **kwargs: Any) -> Any:
            notes.extend([note] * (note not in notes))
            return answer

        return check

    workspace = grant(_ALL_REDUCE, object())
    with (
        mock.patch.object(packed, "disagreement", grant(_PACKING, None)),
        mock.patch.object(four_bit_experts, "disagreement", grant(_EXPERTS, None)),
        mock.patch.multiple(
            allreduce_rms_fusion,
            create=True,  # It imports these only if it finds FlashInfer.
            get_fi_ar_workspace=workspace,
            get_fi_ar_quant_workspace=workspace,
            destroy_fi_ar_workspace=lambda: None,
        ),
    ):
        yield


def in_words(config: Any, layers: Sequence[nn.Module]) -> list[str]:
    chosen: dict[str, dict[str, None]] = {"attention": {}, "experts": {}, "quantised layers": {}}
    for module in (each for layer in layers for each in layer.modules()):
        method: Any = getattr(module, "quant_method", None)
        if (backend := getattr(module, "attn_backend", None)) and hasattr(module, "impl"):
            chosen["attention"][backend.get_name()] = None
        elif hasattr(method, "moe_kernel"):
            kernel = getattr(method.moe_kernel, "fused_experts", method)
            chosen["experts"][type(kernel).__name__] = None
        else:
            chosen["quantised layers"] |= dict.fromkeys(_kernels(module, method))
    listed = [f"{' and '.join(names)} for {use}" for use, names in chosen.items() if names]
    notes = [
        f"vLLM chooses {', '.join(listed)}, from the card's architecture and the packages here."
    ] * bool(listed)
    if not has_flashinfer():
        notes.append("vLLM cannot use FlashInfer here. Where it can, it may choose otherwise.")
    return notes


def _kernels(module: nn.Module, method: Any) -> Iterator[str]:
    """Each format keeps its kernel under a name of its own."""
    if type(method).__name__.startswith("Unquantized"):
        return
    for owner in (method, getattr(module, "scheme", None)):
        for each in getattr(owner, "__dict__", {}).values():
            if type(each).__module__.startswith("vllm.model_executor.kernels."):
                yield type(each).__name__
