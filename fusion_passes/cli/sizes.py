"""What is wrong with a config's sizes, in the config's own words."""

from typing import Any

from fusion_passes.cli.outcome import Failure

_MAIN = ("hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
_POSITIVE = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")


def _sizes(config: Any, *names: str) -> list[int]:
    """0 for one that it lacks, or that differs from layer to layer."""
    found = [vars(config).get(_spelled(config, name)) for name in names]
    return [each if type(each) is int else 0 for each in found]


def check_given(settings: dict[str, Any], model: str) -> None:
    """On a config as it is stored, since transformers divides by some of these as it reads it."""
    from transformers import CONFIG_MAPPING

    kind = settings.get("model_type")
    spellings = CONFIG_MAPPING[kind].attribute_map if kind in CONFIG_MAPPING else {}
    for name in (*_POSITIVE, *(spellings.get(each, each) for each in _POSITIVE)):
        if isinstance(given := settings.get(name), int) and given < 1:
            raise Failure(f"{model}: {name} is {given}, and must be at least 1")
    if isinstance(text := settings.get("text_config"), dict):
        check_given(text, model)


def check_heads(config: Any, model: str) -> None:
    heads, shared = _sizes(config.get_text_config(), "num_attention_heads", "num_key_value_heads")
    if shared > 0 and heads % shared:
        raise Failure(
            f"{model}: num_attention_heads ({heads}) is no multiple of "
            f"num_key_value_heads ({shared})"
        )


def suspect(config: Any) -> str | None:
    """The likely cause, once a model has failed. Some types of model run with such sizes."""
    text = config.get_text_config()
    for name in ("head_dim", "num_key_value_heads", "intermediate_size"):
        if type(given := vars(text).get(name)) is int and given < 1:
            return f"{name} is {given}"
    width, heads, head = _sizes(text, "hidden_size", "num_attention_heads", "head_dim")
    head = head or width // max(heads, 1)
    rope = getattr(text, "rope_parameters", None)
    share = (rope.get("partial_rotary_factor") or 1) if isinstance(rope, dict) else 0
    rotary = max(_sizes(text, "qk_rope_head_dim", "rotary_dim")) or int(head * share)
    if rotary % 2:
        return f"RoPE turns pairs of channels, and the rotary size is odd ({rotary})"
    if share > 1:
        return f"partial_rotary_factor is {share}, so more than a head is rotated"
    chosen, *totals = _sizes(
        text, "num_experts_per_tok", "num_experts", "num_local_experts", "n_routed_experts"
    )
    if chosen > max(totals) > 0:
        return f"num_experts_per_tok ({chosen}) is more than the {max(totals)} experts"
    return None


def defaults_warning(settings: dict[str, Any], config: Any) -> str | None:
    """transformers accepts a setting that it does not know, and uses its own default."""
    text = config.get_text_config()
    inner = [settings.get(name) for name, each in vars(config).items() if each is text]
    # A setting that the class declares has a default there. Older classes declare none.
    declared = [name for name in _MAIN if hasattr(type(text), _spelled(text, name))] or _MAIN
    used = {
        name: size for name, size in zip(declared, _sizes(text, *declared), strict=True) if size
    }
    for stored in (*inner, settings):
        given = [
            stored[key] == size
            for name, size in used.items()
            for key in {name, _spelled(text, name)}
            if isinstance(stored, dict) and key in stored
        ]
        if given and (all(given) or stored is not settings or text is config):
            return None
    defaults = ", ".join(f"{_spelled(text, name)} {size}" for name, size in used.items())
    warning = f"Warning: the config gives none of the sizes of {text.model_type}, so these are its"
    return f"{warning} defaults: {defaults}." if used else None


def _spelled(config: Any, name: str) -> str:
    return config.attribute_map.get(name, name)
