"""The vLLM adapter. `VllmPass` is the route that patches nothing; `plugin` adds `custom_passes`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusion_passes.vllm.inductor_pass import VllmPass

__all__ = ["VllmPass"]


def __getattr__(name: str) -> Any:  # The plugin runs while vLLM is half imported.
    if name != "VllmPass":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fusion_passes.vllm.inductor_pass import VllmPass

    return VllmPass
