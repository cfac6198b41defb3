"""Making a model's `generate()` use a `DecodeLoop`, and undoing that."""

import inspect
from collections.abc import Iterable
from typing import Any, TypeVar

from transformers import GenerationMixin, StopStringCriteria

from fusion_passes.generate.hook import DecodeLoop
from fusion_passes.generate.stock import method_of
from fusion_passes.report import Report

Model = TypeVar("Model")
_SIGNATURE = inspect.signature(GenerationMixin.generate)


class _Generate:
    """Stands in the model's `__dict__` for its `generate`."""

    def __init__(self, model: Any, loop: DecodeLoop) -> None:
        self.model, self.loop, self.replaced = model, loop, vars(model).get("generate")

    @property
    def __wrapped__(self) -> Any:
        return self.replaced or type(self.model).generate.__get__(self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.replaced or type(self.model).generate is not GenerationMixin.generate:
            self.loop._decline("the model has its own generate()")
            return self.__wrapped__(*args, **kwargs)
        named = _SIGNATURE.bind(self.model, *args, **kwargs).arguments
        del named["self"]
        options = named.pop("kwargs", {})
        config, _ = self.model._prepare_generation_config(named.get("generation_config"), **options)
        if reason := _beyond_the_hook(config, named):
            self.loop._decline(reason)
            return self.__wrapped__(*args, **kwargs)
        if config.stop_strings is not None and options.get("tokenizer") is not None:
            # With a callable, transformers loses the tokenizer before it builds this criterion.
            criterion = StopStringCriteria(options["tokenizer"], config.stop_strings)
            given = named.get("stopping_criteria") or []
            is_given = any(type(each) is StopStringCriteria for each in given)
            named["stopping_criteria"] = given if is_given else [*given, criterion]
            options["stop_strings"] = None
        return self.__wrapped__(**(named | {"custom_generate": self.loop}), **options)


def _beyond_the_hook(config: Any, named: dict[str, Any]) -> str | None:
    """Why `custom_generate` cannot carry this call."""
    assistant = named.get("assistant_model")
    if named.get("custom_generate") is not None:
        return "custom_generate is given"
    if method_of(config, assistant) not in ("_sample", "_beam_search"):
        return f"the mode is {config.get_generation_mode(assistant).value}"
    if config.cache_implementation == "paged":
        return "the cache is paged"
    return "token_healing is set" if config.token_healing else None


def accelerate(model: Model, passes: str | Iterable[Any] = ("all",), force: bool = False) -> Model:
    """Make `model.generate()`, and so `pipeline()`, decode in a compiled loop. Returns `model`.

    `passes` and `force` are those of `backend()`. A second call replaces the first.
    """
    if not isinstance(model, GenerationMixin):
        raise TypeError(
            "accelerate() takes a transformers model with generate(), not a "
            f"{type(model).__name__}. If that wraps such a model, pass the model inside it"
        )
    loop = DecodeLoop(passes, force)
    vars(model)["generate"] = _Generate(restore(model), loop)
    return model


def restore(model: Model) -> Model:
    """Undo `accelerate()`, if it was applied, and free the loop's buffers. Returns `model`."""
    if isinstance(ours := vars(model).get("generate"), _Generate):
        del vars(model)["generate"]
        if ours.replaced:
            vars(model)["generate"] = ours.replaced
        ours.loop._release()
    return model


def report_of(model: Any) -> Report:
    """The report of a model that `accelerate()` was applied to. It grows with later calls."""
    if not isinstance(ours := getattr(model, "generate", None), _Generate):
        raise ValueError("the model has no report: fusion_passes.accelerate(model) comes first")
    return ours.loop.report
