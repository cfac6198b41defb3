"""Telling the code and the data of vLLM that we know from what a release or a model has changed."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm import envs


def known_name(definition: Any) -> str:
    """The qualified name of a class or a function that vLLM or we define. Otherwise empty."""
    module = getattr(definition, "__module__", None) or ""
    is_known = module.startswith(("vllm.", "fusion_passes."))
    return getattr(definition, "__qualname__", "") if is_known else ""


def is_ours(replacement: Any) -> bool:
    return type(replacement).__module__.startswith("fusion_passes.")


def is_replaced(owner: Any, name: str) -> bool:
    """Whether someone else has given this one object a method in place of its class's."""
    own = vars(owner).get(name)
    if own is None or is_ours(own):
        return False
    is_restored = getattr(own, "__func__", own) is getattr(type(owner), name, None)
    return not (is_restored and getattr(own, "__self__", None) is owner)


def replaced_method(owner: Any, *names: str) -> str | None:
    """Why a takeover must not skip these methods of `owner`, if it must not."""
    for name in names:
        if is_replaced(owner, name):
            return f"this {type(owner).__name__} has a {name} of its own, set on the instance"
    return None


def batch_invariance() -> str | None:
    """Why no kernel of ours may run, if vLLM is set to give results that no batch changes."""
    reason = "VLLM_BATCH_INVARIANT is set, and our launch settings depend on the batch"
    return reason if envs.VLLM_BATCH_INVARIANT else None


def unknown_signature(function: Any, known: str, later: str = "") -> str | None:
    """Why `function` is not as we know it. `later` names what a later release has appended."""
    found = ", ".join(inspect.signature(function).parameters)
    if found in (known, f"{known}, {later}"):
        return None
    return f"{function.__qualname__} takes ({found}), not ({known})"


class Fields:
    """The fields of a batch's metadata that a takeover knows.

    It needs those in `read`. Those in `harmless` may be absent, and either do not change the result
    or are checked by the takeover. Any other must have its default.
    """

    def __init__(self, read: str, harmless: str) -> None:
        self.read = read.split()
        self.known = frozenset([*self.read, *harmless.split()])

    def unsupported(self, path: str) -> str | None:
        """Why we could serve no batch of the dataclass `module:name`."""
        kind = pkgutil.resolve_name(path)
        names = [field.name for field in dataclasses.fields(kind)]
        if missing := [name for name in self.read if name not in names]:
            return f"{kind.__name__} has no {', '.join(missing)}"
        if "__slots__" in vars(kind):
            return f"{kind.__name__} keeps its fields in slots"
        if new := [name for name in names if name not in self.known and not hasattr(kind, name)]:
            return f"it does not know {', '.join(new)} in {kind.__name__}"
        return None

    def cover(self, batch: Any) -> bool:
        """Whether no unknown field is set. This runs for each layer of a step."""
        fields, kind = vars(batch), type(batch)
        for name in fields.keys() - self.known:  # noqa: SIM110 (a generator costs more)
            if fields[name] is not getattr(kind, name, None):
                return False
        return True


def sample(*shape: int, device: torch.device) -> Tensor:
    """Normal values that leave the engine's random state alone."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)


def differs(theirs: Callable[[], Tensor], expected: Tensor) -> bool:
    """Whether vLLM's code gives other rows than `expected`. Near ties may change one in eight."""
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            found = theirs()
    except Exception:  # It has no kernel for this device, or runs only inside a step.
        return False
    if found.shape != expected.shape:
        return True
    is_wrong = (found.float() - expected).norm(dim=1) > 0.02 * expected.norm(dim=1)
    return 8 * int(is_wrong.sum()) > len(expected)
