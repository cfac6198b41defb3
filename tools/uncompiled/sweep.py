"""One process that builds each model on the meta device, and runs the passes without code."""

import contextlib
import importlib
import re
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto
from triton.runtime.jit import KernelInterface
from vllm import ModelRegistry, config, distributed
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.transformers_utils.config import _CONFIG_REGISTRY
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from fusion_passes.compile.backend import POST_PASS
from fusion_passes.compile.dry_run import _leave, _Stop, without_code
from fusion_passes.report import Report
from fusion_passes.vllm import VllmPass
from fusion_passes.vllm.layers import compiling
from fusion_passes.vllm.layers.calls import Call, Declined
from fusion_passes.vllm.layers.captured import decoder_layers
from fusion_passes.vllm.layers.tracing import in_words, rehearse, trace
from tools.uncompiled import page

LAYERS, TOKENS = 4, 5
_H100 = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132)
_reports: dict[str, Report] = {}


class _Enough(BaseException):
    """Leaves a model after its first layers."""


class _OnMeta(TorchFunctionMode):
    """Also for code that names its device."""

    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(
            *args, **(kwargs or {}) | ({"device": "meta"} if "device" in (kwargs or ()) else {})
        )


def architectures() -> list[str]:
    """Those whose default on CUDA is compilation mode NONE, without the draft models."""
    with mock.patch.object(current_platform, "is_cuda", lambda: True):
        names = config.vllm.default_breakable_cudagraph_architectures.__wrapped__()
    return sorted(set(names) - set(registry._SPECULATIVE_DECODING_MODELS))


def _class_on_cuda(name: str) -> Any:
    home, short = registry._VLLM_MODELS[name]
    package = importlib.import_module(registry._resolve_module_name(home))
    with contextlib.suppress(ModuleNotFoundError, AttributeError):
        return getattr(importlib.import_module(f"{package.__name__}.nvidia.model"), short)
    return getattr(package, short)


def _default_config(name: str) -> Any:
    known = {**modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}.items()
    kinds = [
        k
        for k, x in (*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items(), *known)
        if x == name
    ]
    alike = [
        k
        for k in (*_CONFIG_REGISTRY, *CONFIG_MAPPING)
        if name.lower().startswith(k.replace("_", "") + "for")
    ]
    if not (found := [k for k in kinds if k.endswith("_text")] + kinds + alike):
        raise LookupError("neither vLLM nor transformers has a default config for it")
    return (_CONFIG_REGISTRY if found[0] in _CONFIG_REGISTRY else CONFIG_MAPPING)[found[0]]()


def _build(name: str, folder: Path) -> tuple[Any, Any]:
    settings = _default_config(name)
    settings.architectures = [name]
    settings.save_pretrained(folder / name)
    ModelRegistry.register_model(name, _class_on_cuda(name))
    engine = EngineArgs(
        str(folder / name), skip_tokenizer_init=True, dtype="bfloat16", max_model_len=64,
        language_model_only=True, compilation_config={"mode": 0},
    ).create_engine_config()  # fmt: skip
    with config.set_current_vllm_config(engine):
        distributed.destroy_model_parallel()  # Only a mixture gets a group for its experts.
        distributed.init_distributed_environment(1, 0, f"file://{folder}/group", 0, "gloo")
        distributed.initialize_model_parallel()
        with torch.device("meta"), _OnMeta():
            return engine, initialize_model(engine)


def _backend(selected: Any, *args: Any, **kwargs: Any) -> str:
    """No kernel of it runs. Latent attention needs one of its own kind."""
    (wanted,) = (x for x in (*args, *kwargs.values()) if hasattr(x, "use_mla"))
    latent = "FLASHMLA_SPARSE" if wanted.use_sparse else "TRITON_MLA"
    return AttentionBackendEnum[latent if wanted.use_mla else "TRITON_ATTN"].get_path()


def _passes_only(piece: Any, inputs: Any, config_patches: dict[str, Any]) -> Any:
    """On fake CPU tensors, since Inductor's matcher skips those on the meta device."""
    for x in pytree.tree_leaves(inputs):
        if isinstance(x, torch.Tensor):
            x.fake_device = torch.device("cpu")  # type: ignore[attr-defined]
    for node in piece.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cpu"))
    piece.recompile()
    with contextlib.suppress(_Stop):
        without_code(piece, inputs, config_patches, config_patches[POST_PASS], _leave)
    return lambda *args: None


def _trace_first_layers(engine: Any, model: Any, reports: list[Report]) -> None:
    def stand_in(layer: Any) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            (call := Call(args, kwargs)).signature()
            with contextlib.suppress(Exception), _OnMeta():  # As in a warm-up, for what is lazy.
                type(layer).forward(layer, *args, **kwargs)
            traced = trace(layer, call)
            outputs = traced.module.graph.output_node().args[0]
            values = torch.fx.map_arg(outputs, lambda node: node.meta["val"])
            if (kind := repr(rehearse(layer, call, traced, None).lines)) not in _reports:
                _reports[kind] = compiling.compile_layer(traced, VllmPass(force=True), {})[1]
            reports.append(_reports[kind])
            if len(reports) == LAYERS:
                raise _Enough
            results = pytree.tree_map_only(torch.Tensor, _like, list(values))  # type: ignore[arg-type]
            return pytree.tree_unflatten(results, traced.results)

        return forward

    for layer in decoder_layers(model, engine):
        layer.forward = stand_in(layer)
    ids = torch.zeros(TOKENS, dtype=torch.int64, device="meta")
    with config.set_current_vllm_config(engine), set_forward_context(None, engine), torch.no_grad():
        model(input_ids=ids, positions=ids.clone(), intermediate_tensors=None)


def _like(x: torch.Tensor) -> torch.Tensor:
    return torch.empty([int(size) for size in x.shape], dtype=x.dtype, device="meta")


def row_for(name: str, folder: Path) -> dict[str, Any]:
    reports: list[Report] = []
    result, stop = "does not build", ""
    try:
        engine, model = _build(name, folder)
        result = "does not run"
        _trace_first_layers(engine, model, reports)
        raise _Enough if reports else Declined("no decoder layer's forward is called")
    except _Enough:
        result = "traced"
    except Declined as declined:
        result = f"stopped in layer {len(reports)}"
        stop = declined.reason + f" [{declined.source}]" * bool(declined.source)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        stop = f"{in_words(error)} [{Path(frame.filename).name}:{frame.lineno}]"
    total = Report()
    for report in reports:
        total.counts.update(report.counts)
    fused = str(total).removeprefix("fused: ") if reports else ""
    stop = re.sub(r" \(?(/|http)\S+", "", stop)
    return {"architecture": name, "result": result, "fused": fused, "stop": stop}


if __name__ == "__main__":
    importlib.import_module("vllm.v1.worker.cpu.shm")  # It stubs out streams and events.
    current_platform.import_kernels()
    importlib.import_module("tests.vllm.stand_ins").choose_experts_as_on_hopper()
    torch.set_default_dtype(torch.bfloat16)
    with (
        mock.patch.object(current_platform, "get_attn_backend_cls", _backend),
        mock.patch("vllm.model_executor.layers.attention.mla_attention.get_mla_prefill_backend"),
        mock.patch.object(KernelInterface, "__getitem__", lambda *_: lambda *a, **k: None),
        mock.patch.object(torch.cuda, "get_device_properties", lambda *args: _H100),
        # Without a driver, these end the process.
        mock.patch.object(torch.ops, "_C_cuda_utils", None, create=True),
        mock.patch.object(compiling, "compile_fx", _passes_only),
        mock.patch.object(torch.cuda, "get_device_capability", lambda *args: (9, 0)),
    ):
        for architecture in sys.argv[2:] or architectures():
            page.store(row := row_for(architecture, Path(sys.argv[1])))
            print(row, flush=True)
