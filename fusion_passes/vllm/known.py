"""Telling the classes and methods whose code we know from a third party's of the same name."""

from typing import Any


def known_name(definition: Any) -> str:
    """The qualified name of a class or a function that vLLM or we define. Otherwise empty."""
    module = getattr(definition, "__module__", None) or ""
    is_known = module.startswith(("vllm.", "fusion_passes."))
    return getattr(definition, "__qualname__", "") if is_known else ""
