"""Building an architecture as vLLM does on CUDA, on the meta device."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto
from vllm import ModelRegistry, config, distributed
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import utils as loading
from vllm.model_executor.models import registry
from vllm.transformers_utils.config import _CONFIG_REGISTRY
from vllm.v1.worker import workspace

from tools.uncompiled import hopper
from tools.uncompiled.settings import SETTINGS, Settings


def architectures() -> list[str]:
    """Those whose default on CUDA is compilation mode NONE, without the draft models."""
    names = config.vllm.default_breakable_cudagraph_architectures()
    return sorted(set(names) - set(registry._SPECULATIVE_DECODING_MODELS))


def _model_type(name: str) -> str:
    known = [
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.items(),
    ]
    kinds = [kind for kind, each in known if each == name]
    alike = [
        kind
        for kind in (*_CONFIG_REGISTRY, *CONFIG_MAPPING)
        if name.lower().startswith(kind.replace("_", "") + "for")
    ]
    if not (found := [kind for kind in kinds if kind.endswith("_text")] + kinds + alike):
        raise LookupError("neither vLLM nor transformers has a default config for it")
    return found[0]


def _save_config(name: str, settings: Settings, folder: Path) -> None:
    kind = settings.model_type or _model_type(name)
    made = (_CONFIG_REGISTRY if kind in _CONFIG_REGISTRY else CONFIG_MAPPING)[kind]
    made(**copy.deepcopy(settings.config), architectures=[name]).save_pretrained(folder)
    for file, contents in settings.files.items():
        (folder / file).write_text(json.dumps(contents))


def build(name: str, folder: Path) -> tuple[Any, Any]:
    """vLLM's config, and the model with its weights prepared as after loading."""
    settings = SETTINGS.get(name, Settings())
    _save_config(name, settings, folder / name)
    # Given the class, vLLM inspects it in this process, which has the platform.
    ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    engine = EngineArgs(
        str(folder / name), skip_tokenizer_init=True, dtype="bfloat16", max_model_len=4096,
        language_model_only=True, compilation_config={"mode": 0}, **settings.engine,
    ).create_engine_config()  # fmt: skip
    with config.set_current_vllm_config(engine), hopper.as_on_cuda(), hopper.without_kernels():
        distributed.destroy_model_parallel()  # Only a mixture gets a group for its experts.
        distributed.init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
        distributed.initialize_model_parallel()
        workspace.init_workspace_manager(torch.device("meta"))
        with torch.device("meta"):
            model = loading.initialize_model(engine)
            loading.process_weights_after_loading(model, engine.model_config, torch.device("meta"))
    return engine, model
