"""`attention_backend="CUSTOM"` is one name for two backends, and the model decides which."""

from typing import Any

from vllm.config import get_current_vllm_config_or_none


def __getattr__(name: str) -> Any:
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    config = get_current_vllm_config_or_none()
    if config is not None and config.model_config is not None and config.model_config.use_mla:
        from fusion_passes.vllm.latent_backend import FusionMlaBackend

        return FusionMlaBackend
    from fusion_passes.vllm.backend import FusionAttentionBackend

    return FusionAttentionBackend
