"""transformers' own loops, with the forward pass compiled by our backend where they allow it."""

import threading
import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch.fx import GraphModule
from transformers import DynamicCache, MaxLengthCriteria, StaticCache
from transformers.cache_utils import DynamicLayer
from transformers.generation.utils import GENERATION_MODES_MAPPING

from fusion_passes.generate.cache import slots_for
from fusion_passes.generate.refusal import first_line
from fusion_passes.generate.request import Request

_MOST_NEW_TOKENS = 4096
"""Above it the cache stays dynamic: a static one takes memory and time for every slot."""


class _StandIn:
    """The model with some methods replaced, for one call. The model itself is not changed."""

    def __init__(self, model: Any, methods: dict[str, Any]) -> None:
        vars(self).update(methods, _model=model)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._model(*args, **kwargs)


def method_of(config: Any, assistant: Any = None) -> str:
    """The name of transformers' method for a call, or of the hub repository that has it."""
    return GENERATION_MODES_MAPPING[config.get_generation_mode(assistant)]


def run_stock(request: Request, **methods: Any) -> Any:
    model, method = request.model, method_of(request.config)
    if request.prefilled is not None:
        methods["_prefill"] = lambda *args, **kwargs: request.prefilled
    extra = {"streamer": request.streamer} if method == "_sample" else {}
    return getattr(type(model), method)(
        _StandIn(model, methods) if methods else model,
        request.input_ids,
        logits_processor=request.processors,
        stopping_criteria=request.criteria,
        generation_config=request.config,
        synced_gpus=request.synced_gpus,
        **extra,
        **request.arguments,
    )


def can_compile(request: Request) -> bool:
    """Whether `CompiledForward` applies: the cache is static, or a static one can stand in."""
    config, model, cache = request.config, request.model, request.cache
    has_own_way = config.compile_config is not None or config.prefill_chunk_size is not None
    keeps_outputs = config.output_attentions or config.output_hidden_states
    if method_of(config) != "_sample" or has_own_way or keeps_outputs or config.is_assistant:
        return False
    if type(cache) is StaticCache:
        return cache.is_compileable and not cache.offloading
    is_unasked = not (request.has_own_cache or config.cache_implementation)
    return (
        type(cache) is DynamicCache
        and all(type(layer) is DynamicLayer for layer in cache.layers)
        and is_unasked
        and request.prefilled is None
        and _longest(request) - request.input_ids.shape[1] <= _MOST_NEW_TOKENS
        and model._can_compile_fullgraph
    )


def _longest(request: Request) -> float:
    """A `MaxLengthCriteria` of the caller's replaces the limit in the config."""
    limits = [each.max_length for each in request.criteria if type(each) is MaxLengthCriteria]
    return min(limits, default=torch.inf)


def _forward(model: Any, /, **inputs: Any) -> Any:
    return model(**inputs)


class _OrUncompiled:
    """A backend whose failure leaves a graph as it is: the caller may not have asked to compile."""

    def __init__(self, backend: Any, note: Callable[[str], None]) -> None:
        self._backend, self._note, self.reset = backend, note, backend.reset
        self.has_failed = False

    def __call__(self, module: GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        try:
            return self._backend(module, inputs, **options)
        except RestartAnalysis:
            raise
        except Exception as error:
            self.has_failed = True
            cause = getattr(error, "inner_exception", error)
            self._note(f"the forward pass cannot be compiled: {first_line(cause)}")
            return module.forward


class CompiledForward:
    """transformers' sampling loop over a static cache. A cache that is returned keeps its type."""

    def __init__(self, backend: Any, note: Callable[[str], None]) -> None:
        self._backend = _OrUncompiled(backend, note)
        self._forwards: dict[Any, Callable[..., Any]] = {}

    @property
    def has_failed(self) -> bool:
        return self._backend.has_failed

    def _forward_for(self, model: Any) -> Callable[..., Any]:
        """A code object with graphs of its own, for each form of the weights.

        In PyTorch 2.11 the guards miss a weight whose `data` has another dtype or layout.
        """
        form = tuple((x.dtype, x.shape, x.stride(), x.device) for x in model.parameters())
        own = types.FunctionType(_forward.__code__.replace(), globals())
        return self._forwards.setdefault(form, own)

    def run(self, request: Request) -> Any:
        model, config, given = request.model, request.config, request.cache
        # Inductor's CUDA graphs keep their state in the main thread.
        is_main = threading.current_thread() is threading.main_thread()
        mode = "reduce-overhead" if is_main and model.device.type == "cuda" else "default"
        compiled = torch.compile(self._forward_for(model), backend=self._backend, mode=mode)
        methods = {
            "_valid_auto_compile_criteria": lambda *args: True,
            "get_compiled_call": lambda config: partial(compiled, model),
        }
        if type(given) is StaticCache:
            return run_stock(request, **methods)
        embeddings = request.arguments.get("inputs_embeds")
        length = int(_longest(request)) + (0 if embeddings is None else embeddings.shape[1])
        static = StaticCache(model.config, max_cache_len=slots_for(length))
        request.arguments[request.cache_name] = static
        result = run_stock(request, **methods)
        fields = result.items() if config.return_dict_in_generate else ()
        for name in [name for name, each in fields if each is static]:
            for ours, theirs in zip(static.layers, given.layers, strict=True):
                if written := int(ours.get_seq_length()):
                    theirs.update(ours.keys[:, :, :written], ours.values[:, :, :written])
            result[name] = given
        return result
