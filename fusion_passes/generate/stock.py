"""transformers' own loops, with the forward pass compiled by our backend where they allow it."""

import threading
from typing import Any

from transformers import CompileConfig, DynamicCache, GenerationMixin, StaticCache
from transformers.cache_utils import DynamicLayer
from transformers.generation.utils import GENERATION_MODES_MAPPING

from fusion_passes.generate.cache import slots_for
from fusion_passes.generate.request import Request

_MOST_NEW_TOKENS = 4096
"""Above it the cache stays dynamic: a static one takes memory and time for every slot."""


class _Prefilled:
    """A model whose prefill has already run."""

    def __init__(self, model: Any, outputs: Any) -> None:
        self._model, self._outputs = model, outputs

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._model(*args, **kwargs)

    def _prefill(self, *unused: Any, **also_unused: Any) -> Any:
        return self._outputs


def method_of(config: Any, assistant: Any = None) -> str:
    """The name of transformers' method for a call, or of the hub repository that has it."""
    return GENERATION_MODES_MAPPING[config.get_generation_mode(assistant)]


def run_stock(request: Request) -> Any:
    model, method = request.model, method_of(request.config)
    extra = {"streamer": request.streamer} if method == "_sample" else {}
    return getattr(type(model), method)(
        model if request.prefilled is None else _Prefilled(model, request.prefilled),
        request.input_ids,
        logits_processor=request.processors,
        stopping_criteria=request.criteria,
        generation_config=request.config,
        synced_gpus=request.synced_gpus,
        **extra,
        **request.arguments,
    )


def can_compile(request: Request) -> bool:
    """Whether `run_compiled` applies. transformers compiles only over a static cache."""
    config, model = request.config, request.model
    if method_of(config) != "_sample" or config.output_attentions or config.output_hidden_states:
        return False
    if type(request.cache) is StaticCache:
        return True
    is_replaceable = (
        type(request.cache) is DynamicCache
        and not (request.has_own_cache or config.cache_implementation or config.is_assistant)
        and all(type(layer) is DynamicLayer for layer in request.cache.layers)
    )
    is_short = config.max_length - request.input_ids.shape[1] <= _MOST_NEW_TOKENS
    is_usual = type(model)._sample is GenerationMixin._sample and model._can_compile_fullgraph
    return bool(is_replaceable and is_short and is_usual and request.prefilled is None)


def run_compiled(request: Request, backend: Any) -> Any:
    """A `compile_config` of the caller's stands. A cache that is returned keeps its type."""
    model, config, given, name = request.model, request.config, request.cache, request.cache_name
    if config.compile_config is None:
        # Inductor's CUDA graphs keep their state in the main thread.
        has_graphs = threading.current_thread() is threading.main_thread()
        mode = "reduce-overhead" if has_graphs and model.device.type == "cuda" else "default"
        config.compile_config = CompileConfig(backend=backend, mode=mode)
        config.compile_config._compile_all_devices = True
    if type(given) is StaticCache:
        return run_stock(request)
    embeddings = request.arguments.get("inputs_embeds")
    length = config.max_length + (0 if embeddings is None else embeddings.shape[1])
    request.arguments[name] = static = StaticCache(model.config, max_cache_len=slots_for(length))
    result = run_stock(request)
    if config.return_dict_in_generate:
        written = slice(int(static.get_seq_length()))
        for ours, theirs in zip(static.layers, given.layers, strict=True):
            if ours.is_initialized:
                theirs.update(ours.keys[:, :, written], ours.values[:, :, written])
        result[next(key for key, x in result.items() if x is static)] = given
    return result
