"""The step of a model that gets compiled, for each kind of model."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from fusion_passes.cli.models import Requests, Source, random_ids
from fusion_passes.cli.outcome import Failure

_CONTEXT = 8
ENCODED = 128
"""The tokens of a text that an encoder reads, if it has positions for so many."""


class Decode:
    """New tokens on a cache, which is all that `generate()` compiles."""

    kind = "decoder"

    def __init__(self, builder: Any, config: Any, batch: int, tokens: int | None) -> None:
        self.builder, self.config = builder, config
        self.batch, self.tokens = batch, tokens or self._usual_tokens()
        self.notes: list[str] = []

    def _usual_tokens(self) -> int:
        return 1

    def __str__(self) -> str:
        return "a decode step" if self.tokens == 1 else f"a step of {self.tokens} tokens"

    def prepare(self, model: Any) -> None:
        """Run every layer once, and leave what the step starts from."""
        slots, ids = 2 * (_CONTEXT + self.tokens), random_ids(model, self.batch, _CONTEXT)
        self._requests, self._given = Requests(model, slots), dict[str, Any]()
        if hasattr(model.base_model, "build_alibi_tensor"):  # It sizes that by the mask.
            self._given["attention_mask"] = ids.new_ones(self.batch, slots)
        self._requests.step(functools.partial(model, **self._given), ids)

    def run(self, model: Any, forward: Callable[..., Any]) -> None:
        ids = random_ids(model, self.batch, self.tokens)
        self._requests.step(functools.partial(forward, **self._given), ids)


class DecodeAfterEncoder(Decode):
    kind = "encoder-decoder"

    def prepare(self, model: Any) -> None:
        from transformers import EncoderDecoderCache, StaticCache

        encoder = model.get_encoder()
        given = _inputs(encoder, model, self.batch, _text_length(encoder.config))
        encoded = encoder(**given)
        config, length = model.config.get_text_config(decoder=True), encoded[0].shape[1]
        self._given = {"encoder_outputs": encoded, "use_cache": True}
        self._given |= {name: x for name, x in given.items() if name == "attention_mask"}
        if model._can_compile_fullgraph:
            slots = 2 * (_CONTEXT + self.tokens), length
            caches = (StaticCache(config, max_cache_len=each) for each in slots)
            self._given["past_key_values"] = EncoderDecoderCache(*caches)
        self.notes = [
            f"The layers are the decoder's, after an input of {length} positions. "
            "generate() runs the encoder once, and does not compile it."
        ]
        self._step(model, _CONTEXT)

    def run(self, model: Any, forward: Callable[..., Any]) -> None:
        self._step(forward, self.tokens)

    def _step(self, forward: Callable[..., Any], tokens: int) -> None:
        ids = torch.zeros(self.batch, tokens, dtype=torch.int64)
        result = forward(decoder_input_ids=ids, **self._given)
        self._given["past_key_values"] = result.past_key_values


class WholeInput(Decode):
    """One call without a cache: an encoder, an embedding model or a classifier."""

    kind = "encoder"

    def _usual_tokens(self) -> int:
        return _text_length(self.config)

    def __str__(self) -> str:
        read = [words for name, words in _IN_WORDS.items() if name in self._given]
        return f"one pass over {' and '.join(read).format(self.tokens)}"

    def prepare(self, model: Any) -> None:
        self._given = _inputs(model, model, self.batch, self.tokens)
        if hasattr(model.config, "use_cache"):
            self._given["use_cache"] = False
        model(**self._given)

    def run(self, model: Any, forward: Callable[..., Any]) -> None:
        forward(**self._given)


_IN_WORDS = {"input_ids": "{} tokens", "pixel_values": "an image", "input_features": "a sound"}


def _text_length(config: Any) -> int:
    text = getattr(config, "text_config", config)
    return min(getattr(text, "max_position_embeddings", None) or ENCODED, ENCODED)


def _inputs(module: Any, model: Any, batch: int, tokens: int) -> dict[str, Any]:
    """What a tokenizer or a processor would give `module`, as far as its config has the sizes."""
    takes, config = inspect.signature(module.forward).parameters, module.config
    vision, given = getattr(config, "vision_config", config), {}
    if "input_ids" in takes:
        ids = torch.zeros(batch, tokens, dtype=torch.int64)
        texts = {"input_ids": ids, "attention_mask": ids + 1, "decoder_input_ids": ids.clone()}
        given = {name: x for name, x in texts.items() if name in takes}
    if "pixel_values" in takes and not (given and module.can_generate()):
        size = getattr(vision, "image_size", None)
        if size is not None:
            sides = (size, size) if isinstance(size, int) else size
            shape = batch, getattr(vision, "num_channels", 3), *sides
            given["pixel_values"] = torch.zeros(shape, dtype=model.dtype)
    if "input_features" in takes and hasattr(config, "max_source_positions"):
        shape = batch, getattr(config, "num_mel_bins", 80), 2 * config.max_source_positions
        given["input_features"] = torch.zeros(shape, dtype=model.dtype)
    if not given:
        raise Failure(
            f"{type(model).__name__} reads {model.main_input_name}, whose sizes its config does "
            "not give; fusion_passes.explain(model, *inputs) takes inputs of your own"
        )
    return given


def step_of(source: Source, batch: int, tokens: int | None) -> Decode:
    import transformers as hf

    config, sizes = source.whole, (batch, tokens)
    kind, names = type(config), config.architectures or [""]
    if not kind.__module__.startswith("transformers."):  # The model's own code.
        is_causal = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
        if is_causal or kind in hf.MODEL_FOR_CAUSAL_LM_MAPPING:
            return Decode(hf.AutoModelForCausalLM, config, *sizes)
        return WholeInput(hf.AutoModel, config, *sizes)
    saved_as = getattr(hf, str(names[0]), None)
    if getattr(saved_as, "config_class", None) is not kind:
        saved_as = None
    if saved_as is not None and not saved_as.can_generate():
        return WholeInput(saved_as, config, *sizes)
    if config.is_encoder_decoder:
        for auto in (
            hf.AutoModelForSeq2SeqLM,
            hf.AutoModelForSpeechSeq2Seq,
            hf.AutoModelForImageTextToText,
        ):
            if kind in auto._model_mapping:
                return DecodeAfterEncoder(auto, config, *sizes)
    is_decoder = saved_as is not None or getattr(config, "is_decoder", False)
    if kind in hf.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder:
        return WholeInput(hf.AutoModel, config, *sizes)
    if type(source.config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING:
        step = Decode(hf.AutoModelForCausalLM, source.config, *sizes)
    elif kind in hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        step = Decode(hf.AutoModelForImageTextToText, config, *sizes)
    else:
        return WholeInput(hf.AutoModel, config, *sizes)
    if config.get_text_config() is not config:
        step.kind = "multimodal"
        step.notes.append(
            "The layers are the language model's. What reads images or sound runs only in the "
            "prefill, which generate() does not compile."
        )
    return step
