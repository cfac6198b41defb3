"""vLLM's config, model and step for what the user typed, as a worker has them at its warm-up."""

from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import vllm.ir
from pydantic import ValidationError
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from vllm import distributed
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import utils as loading
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.transformers_utils.config import get_config
from vllm.utils.torch_utils import set_default_torch_dtype

from fusion_passes.cli.hollow import as_on_cuda
from fusion_passes.cli.models import Source
from fusion_passes.cli.steps import ENCODED

_TOKENS, _REQUESTS = 8192, 256
"""Room for a step, unless the user asks for more."""
_TRACED = (
    "runs decoder layers that we trace ourselves, since vLLM does not compile this model. An "
    "engine keeps each only if it agrees with the original on the GPU. This assumes that it does."
)


class VllmSource(Source):
    """vLLM has classes of its own for some types of config."""

    def _parse(self) -> Any:
        return get_config(self.location, self.trusted)


def configure(source: Source, options: Any) -> Any:
    load_general_plugins()
    current_platform.check_if_supports_dtype(getattr(torch, options.dtype))  # As a worker does.
    # It would inspect a model's class in yet another process, to keep CUDA out of this one.
    registry._run_in_subprocess = lambda function: function()
    arguments = EngineArgs(
        source.location,
        trust_remote_code=source.trusted,
        skip_tokenizer_init=True,
        dtype=options.dtype,
        tensor_parallel_size=options.tp,
        max_num_seqs=max(_REQUESTS, options.batch),
        max_num_batched_tokens=max(_TOKENS, options.batch * (options.tokens or ENCODED)),
        hf_overrides=_architecture(source),
        compilation_config={"custom_passes": options.passes},
    )
    try:
        return arguments.create_engine_config()
    except ValidationError as error:  # Its own message has all the arguments.
        raise ValueError(error.errors()[0]["msg"].partition(", ")[2] or error) from error


def _architecture(source: Source) -> dict[str, Any]:
    """For a config that names none, vLLM would take the bare model, and compute embeddings."""
    from transformers.models.auto import modeling_auto as auto

    known = {
        **auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        **auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
        **auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    kind = source.settings.get("model_type")
    if source.settings.get("architectures") or kind in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return {}
    return {"architectures": [known[kind]]} if kind in known else {}


def join_ranks(ranks: int) -> None:
    """As the first of `ranks`, in groups that send nothing and open no socket."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    new_group, coordinator = dist.new_group, distributed.parallel_state.GroupCoordinator

    def silent(*args: Any, **kwargs: Any) -> Any:
        off = {"use_device_communicator": False, "use_message_queue_broadcaster": False}
        return coordinator(*args, **kwargs | off)

    with (
        mock.patch.object(dist, "new_group", lambda members, **_: new_group(members)),
        mock.patch.multiple(
            distributed.parallel_state, GroupCoordinator=silent, _node_count=lambda group: 1
        ),
    ):
        distributed.init_distributed_environment(ranks, 0, local_rank=0, backend="fake")
        distributed.initialize_model_parallel(ranks)


def build(config: Any) -> nn.Module:
    config.kernel_config.ir_op_priority.set_default()
    vllm.ir.set_default_torch_wrap(config.compilation_config.ir_enable_torch_wrap)
    with set_default_torch_dtype(config.model_config.dtype):
        model = loading.initialize_model(config)
        for weight in model.parameters():
            if weight.is_floating_point():  # A kernel may be chosen by whether scales are equal.
                weight.data.fill_(1)
        with as_on_cuda():
            loading.process_weights_after_loading(model, config.model_config, torch.device("cpu"))
    for layer in config.compilation_config.static_forward_context.values():
        if hasattr(layer, "get_state_shape"):  # A mixer's takeover looks at its states.
            states = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
            layer.kv_cache = tuple(torch.empty(1, *shape, dtype=x) for shape, x in states)
    return model.eval()


class Step:
    """`batch` requests with `queries` new tokens each."""

    def __init__(self, config: Any, batch: int, queries: int | None) -> None:
        self._config, settings = config, config.model_config
        self.kind = "multimodal" if settings.is_multimodal_model else "decoder"
        if settings.is_encoder_decoder:
            self.kind = "encoder-decoder"
        elif settings.runner_type == "pooling":
            self.kind = "encoder"
        usual = min(ENCODED, settings.max_model_len) if self.kind == "encoder" else 1
        self.queries = queries or usual
        self._tokens = batch * self.queries
        captured = config.compilation_config.cudagraph_capture_sizes or ()
        self.padded = min((n for n in captured if n >= self._tokens), default=self._tokens)
        """The tokens of the CUDA graph that it replays, if any."""
        self.requests = self.padded if self.queries == 1 else batch

    def __str__(self) -> str:
        if self.kind == "encoder":
            return f"one pass over {self.queries} tokens"
        return "a decode step" if self.queries == 1 else f"a prefill of {self.queries} tokens"

    def notes(self, served: Any) -> list[str]:
        """`served` is the range of the step's graphs, if vLLM compiles the model."""
        padded = f", padded to {self.padded} tokens," * (self.padded > self._tokens)
        graphs = served and f"runs vLLM's graphs for {served.start} to {served.end} tokens."
        notes = [f"The step{padded} {graphs or _TRACED}"]
        if self.kind in ("multimodal", "encoder-decoder"):
            notes.append("What reads the images, the sound or the encoder's input is left out.")
        if (ranks := self._config.parallel_config.tensor_parallel_size) > 1:
            notes.append(f"This is the first of {ranks} ranks.")
        return notes

    def run(self, model: Any, least: int = 2) -> None:
        """With the inputs of vLLM's warm-up. Dynamo would take 1 token for a constant."""
        settings = self._config.model_config
        tokens = max(self.padded, least)
        ids, positions = (torch.zeros(tokens, dtype=x) for x in (torch.int32, torch.int64))
        if settings.uses_mrope:
            positions = positions.new_zeros(3, tokens + 1)[:, :tokens]
        given: dict[str, Any] = {"input_ids": ids, "positions": positions}
        if not settings.is_encoder_decoder:
            given |= {"intermediate_tensors": None, "inputs_embeds": None}
            if settings.is_multimodal_model:
                width = settings.get_inputs_embeds_size()
                given["inputs_embeds"] = torch.empty(tokens, width, dtype=settings.dtype)
                given["input_ids"] = ids if getattr(model, "requires_raw_input_tokens", 0) else None
        with set_forward_context(None, self._config, num_tokens=tokens):
            model(**given)
