"""`attention_backend="CUSTOM"` is one name for two backends, and the model decides which."""

from typing import Any

from vllm.compilation import backends
from vllm.config import get_current_vllm_config_or_none

_DRAFTS = ("draft_model", "eagle_head", "dflash_head", "dspark_head")


def _is_building_latents() -> bool:
    """A draft model is built under its target's config, and need not attend as that does."""
    if (config := get_current_vllm_config_or_none()) is None:
        return False
    model = config.model_config
    if backends.model_tag in _DRAFTS:
        model = getattr(config.speculative_config, "draft_model_config", None) or model
    return model is not None and model.use_mla


def __getattr__(name: str) -> Any:
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _is_building_latents():
        from fusion_passes.vllm.backends.latent import FusionMlaBackend

        return FusionMlaBackend
    from fusion_passes.vllm.backends.dense import FusionAttentionBackend

    return FusionAttentionBackend
