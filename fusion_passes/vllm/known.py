"""Telling the classes and methods whose code we know from others of the same name."""

from typing import Any


def known_name(definition: Any) -> str:
    """The qualified name of a class or a function that vLLM or we define. Otherwise empty."""
    module = getattr(definition, "__module__", None) or ""
    is_known = module.startswith(("vllm.", "fusion_passes."))
    return getattr(definition, "__qualname__", "") if is_known else ""


def is_replaced(owner: Any, name: str) -> bool:
    """Whether someone else has given this one object a method in place of its class's."""
    own = vars(owner).get(name)
    if own is None or type(own).__module__.startswith("fusion_passes."):
        return False
    is_restored = getattr(own, "__func__", own) is getattr(type(owner), name, None)
    return not (is_restored and getattr(own, "__self__", None) is owner)


def replaced_method(owner: Any, *names: str) -> str | None:
    """Why a stand-in must not skip these methods of `owner`, if it must not."""
    for name in names:
        if is_replaced(owner, name):
            return f"this {type(owner).__name__} has a {name} of its own, set on the instance"
    return None
