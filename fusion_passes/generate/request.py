"""One call of `generate()`, and the checks on it that need no forward pass."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules import module as all_modules
from transformers import Cache, GenerationMixin
from transformers.cache_utils import LinearAttentionLayer
from transformers.generation import utils as generation

from fusion_passes.generate.cache import check_cache
from fusion_passes.generate.refusal import Declined, require

CONSTANT = ("use_cache", "logits_to_keep")
PER_TOKEN = ("position_ids", "token_type_ids", "mm_token_type_ids")
_PREFILL_ONLY = (
    *getattr(generation, "MULTIMODAL_INPUTS_TO_DROP_OUTSIDE_PREFILL", ()),
    *("inputs_embeds", "image_grid_thw", "video_grid_thw", "second_per_grid_ts"),
)
_REPLACED = ("_sample", "_update_model_kwargs_for_generation")
_WITHOUT_MODES = (torch.nn.Linear, torch.nn.Embedding)
"""Training mode changes nothing in these. `resize_token_embeddings` leaves a new head in it."""
_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


@dataclass
class Request:
    """What transformers hands to a decoding method."""

    model: Any
    input_ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    arguments: dict[str, Any]
    """For the model's forward pass."""
    streamer: Any
    synced_gpus: bool
    prefilled: Any = None
    """The model's outputs for the prompt, once it has run."""

    @property
    def cache_name(self) -> str:
        return next((name for name, x in self.arguments.items() if isinstance(x, Cache)), "")

    @property
    def cache(self) -> Any:
        return self.arguments.get(self.cache_name)

    @property
    def has_own_cache(self) -> bool:
        """Whether the caller has passed a cache in."""
        return getattr(self.cache, "_is_user_defined", False)

    @property
    def shows_cache(self) -> bool:
        return self.has_own_cache or bool(self.config.return_dict_in_generate)


def check_model(request: Request, force: bool) -> None:
    """What keeps the model from being compiled, in whichever loop."""
    model, device = request.model, request.model.device
    is_served = device.type == "cuda" or (force and device.type == "cpu")
    require(is_served, f"the model is on {device.type}, not on a GPU; force=True takes the CPU too")
    require(not request.config.disable_compile, "disable_compile is set")
    require(not model.config.is_encoder_decoder, "the model has an encoder")
    is_spread = len(set(getattr(model, "hf_device_map", {}).values())) > 1
    is_sharded = request.synced_gpus or (getattr(model, "_tp_size", None) or 1) > 1
    require(not is_spread and not is_sharded, "the model is spread over several devices")
    quantiser = getattr(model, "hf_quantizer", None)
    is_compileable = quantiser is None or quantiser.is_compileable
    require(is_compileable, f"transformers cannot compile models of {type(quantiser).__name__}")
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    require(attention in ("sdpa", "eager"), f"the attention implementation is {attention}")
    # With a cache of fixed size such a model sees empty slots, or gets a causal mask after all.
    is_causal = getattr(model.config.get_text_config(decoder=True), "is_causal", True)
    is_causal = is_causal and request.arguments.get("is_causal") is not False
    require(is_causal, "is_causal is off")
    require(not torch.is_autocast_enabled(device.type), "autocast is on")
    hooks = [*all_modules._global_forward_hooks.values()]
    hooks += all_modules._global_forward_pre_hooks.values()
    for name, module in model.named_modules():
        if module.training and type(module) not in _WITHOUT_MODES:
            raise Declined(f"{name or 'the model'} is in training mode; model.eval() ends that")
        hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    # transformers' own hooks collect hidden states, and do nothing unless those are asked for.
    is_inert = all(getattr(x, "__module__", "").startswith("transformers.") for x in hooks)
    require(is_inert, "the model has forward hooks, which a replayed step would not call")


def check_options(request: Request) -> None:
    """What only transformers' loop can do."""
    model, config = request.model, request.config
    for name in _REPLACED:
        method = getattr(getattr(model, name), "__func__", None)
        require(method is getattr(GenerationMixin, name), f"the model has its own {name}")
    for name in _OUTPUTS:
        require(not (config.return_dict_in_generate and getattr(config, name)), f"{name} is set")
    require(not config.is_assistant, "the model is another model's assistant")
    require(config.use_cache and request.cache_name, "there is no cache")
    check_cache(request.cache)
    # Others may take the cache's size for the text's length. Hybrids leave the mark unset for
    # their recurrent layers, whose states have a fixed size anyway.
    is_recurrent = any(isinstance(layer, LinearAttentionLayer) for layer in request.cache.layers)
    is_vouched_for = model._can_compile_fullgraph or is_recurrent
    require(is_vouched_for, "transformers does not mark the model as fit for a static cache")
    known = (request.cache_name, "attention_mask", *CONSTANT, *PER_TOKEN, *_PREFILL_ONLY)
    for name, given in request.arguments.items():
        require(name in known or given is None, f"the argument {name} is not known")
        if name in CONSTANT:
            require(not isinstance(given, Tensor), f"{name} is a tensor")
    mask = request.arguments.get("attention_mask")
    require(mask is None or mask.dim() == 2, "the attention mask is not [batch, tokens]")
