"""Building users' passes and patterns that are written as vLLM's are, once the model exists."""

from typing import Any

from vllm.config import get_layers_from_vllm_config, set_current_vllm_config

from fusion_passes.own_rules import Registered
from fusion_passes.selection import Unbuilt
from fusion_patterns.engine.step import Step


def build(unbuilt: Unbuilt, config: Any) -> Any:
    """A pass gets the config. A pattern is built and traced for each kind of attention layer."""
    first, *others = unbuilt.parameters
    kinds = dict.fromkeys(tuple(each[name] for name in others) for each in _layers(config))
    if others and not kinds:
        raise ValueError(f"{unbuilt.name} takes {others[0]}, but the model has no attention layer")
    with set_current_vllm_config(config):
        built = [
            unbuilt.definition(**{first: config}, **dict(zip(others, kind, strict=True)))
            for kind in kinds or [()]
        ]
        is_traced = not (callable(built[0]) or isinstance(built[0], Step))
        return Registered(*built) if is_traced else built[0]


def _layers(config: Any) -> list[dict[str, Any]]:
    from vllm.model_executor.layers.attention import Attention

    eps = getattr(config.model_config.hf_text_config, "rms_norm_eps", 1e-6)
    return [
        {
            "head_dim": x.head_size,
            "num_heads": x.num_heads,
            "num_kv_heads": x.num_kv_heads,
            "eps": eps,
        }
        for x in get_layers_from_vllm_config(config, Attention).values()
    ]
