"""One rank's share of a model under tensor parallelism, split as vLLM splits it."""

from typing import Any

from torch import Tensor, nn

from fusion_passes.cli.models import Source, decoder_layers
from fusion_passes.cli.outcome import Failure
from fusion_passes.cli.stand_ins import all_reduce
from fusion_passes.cli.steps import step_of

_SPLIT = (
    "num_attention_heads",
    "intermediate_size",
    "intermediate_size_mlp",
    "moe_intermediate_size",
    "shared_intermediate_size",
    "shared_expert_intermediate_size",
    "linear_num_key_heads",
    "linear_num_value_heads",
)
_REPEATED = "num_key_value_heads"
"""If there are fewer than ranks, each rank has a copy of one."""
_VOCABULARY_STEP = 64


class Rank:
    """Replaces the config of `source` with that of one rank."""

    def __init__(self, source: Source, ranks: int, dtype: Any) -> None:
        self._ranks, self._name = ranks, source.name
        whole = _build(source, dtype)
        settings = source.whole.to_dict()
        text = source.whole.get_text_config()
        inner = [name for name, each in vars(source.whole).items() if each is text]
        self._split(settings[inner[0]] if inner else settings)
        try:
            source.whole = type(source.whole).from_dict(settings)
        except Exception as error:
            raise self._refusal("its config does not take one rank's sizes") from error
        layers = (decoder_layers(each)[1] for each in (whole, _build(source, dtype)))
        self._reduced = [self._compare(*pair) for pair in zip(*layers, strict=True)]
        """For each layer, the blocks whose results the ranks add up."""

    def _refusal(self, cause: str) -> Failure:
        return Failure(f"cannot split {self._name} over {self._ranks} ranks: {cause}")

    def _split(self, settings: dict[str, Any]) -> None:
        if "num_attention_heads" not in settings:
            raise self._refusal("its config has no num_attention_heads")
        if not settings.get("head_dim") and "kv_lora_rank" not in settings:
            settings["head_dim"] = settings["hidden_size"] // settings["num_attention_heads"]
        for each in (settings, *(settings.get("per_layer_config") or {}).values()):
            for name in (*_SPLIT, _REPEATED):
                if given := each.get(name):
                    is_list = isinstance(given, list)
                    shares = [self._share(name, size) for size in (given if is_list else [given])]
                    each[name] = shares if is_list else shares[0]
        if "vocab_size" in settings:
            padded = -(-settings["vocab_size"] // _VOCABULARY_STEP) * _VOCABULARY_STEP
            settings["vocab_size"] = self._share("vocab_size", padded)
            if settings.get("pad_token_id"):  # It may lie in another rank's share.
                settings["pad_token_id"] = 0

    def _share(self, name: str, size: int) -> int:
        if name == _REPEATED and self._ranks % size == 0:
            return 1
        if size % self._ranks:
            raise self._refusal(f"{name} is {size}")
        return size // self._ranks

    def _compare(self, whole: nn.Module, part: nn.Module) -> list[str]:
        """Refuses a layer that the smaller config does not split as ranks would."""
        reduced = []
        for (name, old), new in zip(whole.named_modules(), part.modules(), strict=True):
            before, after = ([w.shape for w in each.parameters()] for each in (old, new))
            if any(getattr(old, n, 0) != getattr(new, n, 0) for n in ("head_dim", "head_size")):
                raise self._refusal("the size of its heads follows from their number")
            if before != after and not list(old.children()) and all(len(s) == 1 for s in before):
                raise self._refusal(f"{name} is a norm over the channels of all ranks")
            if name and "." not in name and before != after:
                if not isinstance(new, nn.Linear) or new.out_features == old.out_features:
                    reduced.append(name)
            elif name and "." not in name and before == after and _share_of(old, whole) > 0.1:
                raise self._refusal(f"no setting that is known here splits {name}")
        return reduced

    def add_all_reduces(self, model: nn.Module) -> None:
        for layer, names in zip(decoder_layers(model)[1], self._reduced, strict=True):
            for name in names:
                layer.get_submodule(name).register_forward_hook(_reduce)


def _build(source: Source, dtype: Any) -> nn.Module:
    step = step_of(source, 1, None)
    return source.build_as(step.builder, step.config, dtype)


def _share_of(block: nn.Module, layer: nn.Module) -> float:
    part, whole = (sum(w.numel() for w in each.parameters()) for each in (block, layer))
    return part / max(whole, 1)


def _reduce(module: nn.Module, args: Any, result: Any) -> Any:
    if isinstance(result, Tensor):
        return all_reduce(result)
    return all_reduce(result[0]), *result[1:]
