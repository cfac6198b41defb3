"""A checkpoint's quantisation, applied to a hollow model as transformers would run it."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import Tensor, nn

from fusion_kernels.cards.card import Card
from fusion_passes.cli.hollow import SkipWork, hollow
from fusion_passes.cli.layers import own_class
from fusion_passes.cli.models import decoder_layers
from fusion_passes.cli.outcome import Failure
from fusion_passes.cli.stand_ins import quantised_layer

_LISTS_OF_EXCEPTIONS = ("modules_to_not_convert", "llm_int8_skip_modules", "ignored_layers")


class Quantisation:
    def __init__(self, settings: dict[str, Any], card: Card) -> None:
        self._settings, self._card = settings, card
        is_bnb = settings.get("load_in_4bit") or settings.get("load_in_8bit")
        self.method = "bitsandbytes" if is_bnb else str(settings.get("quant_method") or "unknown")
        self.notes: list[str] = []
        self.reason = f"the {self.method} weights are left to another library's kernels"
        """Why a layer that `quantised_layer` stands for is not fused."""

    @contextlib.contextmanager
    def applied(self, model: Any) -> Iterator[None]:
        """`model` is on the meta device, and is made hollow."""
        with contextlib.ExitStack() as stack:
            if self.method == "compressed-tensors":
                self._apply_compressed_tensors(model)
            hollow(model)
            if self.method == "torchao":
                self._apply_torchao(model, stack)
            elif self.method in ("fp8", "mxfp8") and 0 < self._card.capability < 89:
                self.notes.append(
                    f"{self._card.arch} has no FP8, so transformers expands the checkpoint's "
                    "weights to 16 bits as it loads them. That is what is traced."
                )
            elif self.method != "compressed-tensors":
                self._hide_layers(model)
            yield

    def _quantiser(self) -> Any:
        from transformers.quantizers import AutoHfQuantizer

        return AutoHfQuantizer.from_config(copy.deepcopy(self._settings), pre_quantized=True)

    def _apply_compressed_tensors(self, model: Any) -> None:
        from compressed_tensors.quantization import QuantizationStatus

        # This is the state after the first step, which unpacks the weights.
        self._settings = {**self._settings, "quantization_status": "frozen"}
        quantiser = self._quantiser()
        wants_fp8 = getattr(quantiser.quantization_config, "use_optimized_inference", False)
        quantiser.use_fp8_kernel = wants_fp8 and self._card.has_fp8
        quantiser.preprocess_model(model, dtype=model.dtype)
        for module in model.modules():
            if hasattr(module, "quantization_status"):
                module.quantization_status = QuantizationStatus.DECOMPRESSED
        self.notes.append(
            "The checkpoint's compressed-tensors quantisation is applied, with FP8 products."
            if quantiser.use_fp8_kernel
            else "transformers expands this compressed-tensors checkpoint's weights to 16 bits, "
            "and only imitates the rounding of activations. That is what is traced. vLLM keeps "
            "the weights quantised, and its log says what is fused there."
        )

    def _apply_torchao(self, model: Any, stack: contextlib.ExitStack) -> None:
        parts = _parts(self._quantiser().quantization_config.get_apply_tensor_subclass())
        if any("Int4" in type(each).__name__ for each in parts):
            self.reason = "its 4-bit weights, which only a GPU can pack, are not traced"
            return self._hide_layers(model)
        # torchao asks this machine what to run, and the answer must be that of the card.
        answers: dict[str, Any] = {
            "torchao.quantization.quant_api._check_hardware_support": self._require_fp8,
            "torchao.kernel.intmm._cpu_is_vnni_supported": lambda: False,
        }
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, answer, create=True))
        with SkipWork():
            self.quantise_with_torchao(model)
        self.notes.append(f"The checkpoint's torchao quantisation is applied: {_names(parts)}.")

    def quantise_with_torchao(self, model: Any) -> None:
        from torchao.quantization import FqnToConfig, quantize_

        quantiser = self._quantiser()
        config = quantiser.quantization_config.get_apply_tensor_subclass()
        for each in _parts(config):
            each.set_inductor_config = False
        quantiser.preprocess_model(model, dtype=model.dtype)

        def is_quantised(module: nn.Module, name: str) -> bool:
            has_weight = isinstance(module, nn.Linear | nn.Embedding)
            return has_weight and quantiser.param_needs_quantization(model, f"{name}.weight")

        quantize_(model, config, None if isinstance(config, FqnToConfig) else is_quantised)

    def _require_fp8(self, granularity: Any) -> None:
        if self._card.capability and not self._card.has_fp8:
            raise Failure(f"torchao's FP8 activations need sm_89 or later, not {self._card.arch}")

    def _hide_layers(self, model: Any) -> None:
        from transformers.pytorch_utils import Conv1D
        from transformers.quantizers.quantizers_utils import should_convert_module

        left = [each for key in _LISTS_OF_EXCEPTIONS for each in self._settings.get(key) or ()]
        head = None if self._settings.get("lm_head") else model.get_output_embeddings()
        inside = {id(each) for layer in decoder_layers(model)[1] for each in layer.modules()}
        for name, module in list(model.named_modules()):
            if module is head or not should_convert_module(name, left):
                continue
            if self.method == "mxfp4":  # Its kernels take the router too, and no other layer.
                if any(map(_holds_experts, module.children())):
                    own_class(module, forward=lambda self, x: (_experts(self, x), None))
            elif _holds_experts(module) and id(module) in inside and self.method != "bitsandbytes":
                own_class(module, forward=_experts)
            elif isinstance(module, nn.Linear | Conv1D):
                own_class(module, forward=_linear)
        self.notes.append(
            f"The checkpoint is quantised, and {self.reason}. Each such layer stands here as one "
            "call, without any graph break that those kernels may cause."
        )
        if self.method == "fp8":
            self.notes.append("In vLLM the passes do read FP8 layers, and its log has the sites.")
        self.notes += filter(None, [self._why_not_compiled()])

    def _why_not_compiled(self) -> str | None:
        from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING as known

        kind = known.get(self.method) or known.get(f"{self.method}_4bit")
        if kind is None:
            return f"transformers cannot load {self.method} checkpoints."
        if object.__new__(kind).is_compileable:  # Building one needs the format's own package.
            return None
        return (
            f"generate() does not compile {self.method} checkpoints, so no pass runs there. "
            "What follows holds only for torch.compile(model)."
        )


def _parts(config: Any) -> list[Any]:
    from torchao.quantization import FqnToConfig

    by_name = isinstance(config, FqnToConfig)
    return list(filter(None, config.fqn_to_config.values())) if by_name else [config]


def _names(configs: list[Any]) -> str:
    return ", ".join(sorted({type(each).__name__ for each in configs}))


def _holds_experts(module: nn.Module) -> bool:
    stacked = [each for each in module.parameters(recurse=False) if each.dim() == 3]
    return len(stacked) > 1


def _experts(self: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    others = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
    return quantised_layer(x, others, x.shape[-1])


def _linear(self: Any, x: Tensor) -> Tensor:
    outputs = self.weight.shape[0 if isinstance(self, nn.Linear) else 1]
    return quantised_layer(x, [self.weight], outputs)
