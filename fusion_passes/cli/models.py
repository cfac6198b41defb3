"""From what the user typed to a transformers model, and steps of that model."""

import contextlib
import copy
import inspect
import json
import logging
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fusion_kernels.cards.card import HOPPER, Card
from fusion_passes.cli import limits, sizes
from fusion_passes.cli.outcome import Failure, gist, is_out_of_memory, progress
from fusion_passes.selection import select

UNQUANTISED = "The checkpoint is quantised; this is the model without its quantisation."
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")
_NEVER_HALF = ("gemma2", "gemma3", "gemma3_text", "glm4", "plamo2", "shieldgemma2")
"""vLLM refuses float16 for these types of model."""
_Kind = TypeVar("_Kind", bound="Source")


def stored_config(name: str) -> tuple[Path, dict[str, Any]] | None:
    """The file and its settings, unless `name` is one for the hub."""
    if not (path := Path(name).expanduser()).exists():
        if name.startswith((".", "/", "~")) or name.endswith(".json") or name.count("/") > 1:
            raise Failure(f"{name} does not exist")
        return None
    file = path / "config.json" if path.is_dir() else path
    try:
        settings = json.loads(file.read_bytes())
    except OSError as error:
        raise Failure(f"cannot read {file}: {error.strerror}") from None
    except RecursionError:
        raise Failure(f"{file} is nested too deeply") from None
    except ValueError as error:
        raise Failure(f"{file} is not JSON: {error}") from None
    if not isinstance(settings, dict) or not isinstance(settings.get("model_type"), str):
        raise Failure(f"{file} is no model's config: it has no model_type")
    limits.check_settings(settings, name)
    return file, settings


class Source:
    """A hub name, a folder or a config file."""

    def __init__(self, name: str, trust_remote_code: bool = False) -> None:
        self.name, self.location, self.trusted = name, name, trust_remote_code
        self.has_weights = True
        self.warnings: list[str] = []
        if stored := stored_config(name):
            self._mirror(*stored)
        self.whole = self._read_config()
        """With the configs of any towers for images or sound."""

    @classmethod
    def of(cls: type[_Kind], options: Any, card: Card = HOPPER) -> _Kind:
        """A command's model. Without `--dtype`, `options` get the dtype that it is served in."""
        source = cls(options.model, options.trust_remote_code)
        is_half = (source.whole.dtype or source.whole.get_text_config().dtype) == torch.float16
        if getattr(options, "host", None) == "vllm":
            lacks_bfloat16 = card.capability < 80
            is_half = (is_half or lacks_bfloat16) and source.whole.model_type not in _NEVER_HALF
            if lacks_bfloat16 and not is_half:
                options.dtype = options.dtype or "float32"
        options.dtype = options.dtype or ("float16" if is_half else "bfloat16")
        return source

    @property
    def config(self) -> Any:
        """That of the causal language model, or of the part that may be one."""
        from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

        whole = self.whole
        is_causal = type(whole) in MODEL_FOR_CAUSAL_LM_MAPPING or hasattr(whole, "auto_map")
        return whole if is_causal else whole.get_text_config()

    @property
    def quantisation(self) -> dict[str, Any]:
        configs = self.whole, self.whole.get_text_config()
        found: Any = next(
            filter(None, (getattr(x, "quantization_config", None) for x in configs)), {}
        )
        if not isinstance(found, dict):
            raise Failure(f"{self.name}: quantization_config must be an object, not {found!r}")
        return found

    @property
    def is_quantised(self) -> bool:
        return bool(self.quantisation)

    def _mirror(self, file: Path, settings: dict[str, Any]) -> None:
        """transformers and vLLM want a folder with a `config.json` in plain UTF-8."""
        self._folder = tempfile.TemporaryDirectory(prefix="fusion_passes_")
        self.location = self._folder.name
        Path(self.location, "config.json").write_text(json.dumps(settings))
        for sibling in file.absolute().parent.iterdir():
            if sibling.name != "config.json" and (
                file.name == "config.json" or sibling.suffix == ".py"
            ):
                Path(self.location, sibling.name).symlink_to(sibling)
        self.has_weights = any(any(Path(self.location).glob(each)) for each in _WEIGHTS)

    def _read_config(self) -> Any:
        import transformers

        transformers.logging.set_verbosity_error()
        logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)  # As torchao is imported.
        try:
            settings, _ = transformers.PretrainedConfig.get_config_dict(self.location)
            limits.check_settings(settings, self.name)
            sizes.check_given(settings, self.name)
            self.settings = settings
            config = self._parse()
        except Exception as error:
            raise self._failure("read the config of", error) from None
        sizes.check_heads(config, self.name)
        if warning := sizes.defaults_warning(settings, config):
            self.warnings.append(warning)
            progress(warning)
        return config

    def _parse(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self.location, trust_remote_code=self.trusted)

    def _failure(self, action: str, error: Exception, config: Any = None) -> Exception:
        if isinstance(error, Failure) or is_out_of_memory(error):
            return error
        if "trust_remote_code" in str(error) and not self.trusted:
            return Failure(f"{self.name} has code of its own; --trust-remote-code runs it")
        if "Unrecognized configuration class" in str(error):
            return Failure(f"{self.name} is not a causal language model")
        causes = [
            None if config is None else sizes.suspect(config),
            gist(error).replace(self.location, self.name),
        ]
        return Failure(f"cannot {action} {self.name}: {': '.join(filter(None, causes))}")

    @contextlib.contextmanager
    def running_unfused(self, action: str = "run") -> Iterator[None]:
        """What goes wrong while none of our code is in the model is the config's fault."""
        try:
            yield
        except Exception as error:
            if isinstance(error, ImportError):
                raise
            raise self._failure(action, error, self.config) from error

    def build_as(self, builder: Any, config: Any, dtype: torch.dtype) -> Any:
        """On the meta device. `builder` is one of transformers' auto classes, or a model's."""
        config = copy.deepcopy(config)
        try:
            with torch.device("meta"):
                if issubclass(builder, nn.Module):
                    return builder._from_config(config, dtype=dtype).eval()
                return builder.from_config(
                    config, dtype=dtype, trust_remote_code=self.trusted
                ).eval()
        except Exception as error:
            raise self._failure("build", error, config) from None

    def build(
        self, device: str, dtype: torch.dtype, layers: int | None = None, weights: bool = False
    ) -> Any:
        from transformers import AutoModelForCausalLM

        config = with_depth(self.config, layers)
        options = {"dtype": dtype, "trust_remote_code": self.trusted}
        try:
            if weights:
                model = AutoModelForCausalLM.from_pretrained(
                    self.location, config=config, **options
                )
                return model.to(device).eval()
            torch.manual_seed(0)
            with torch.device(device):
                return AutoModelForCausalLM.from_config(config, **options).eval()
        except Exception as error:
            raise self._failure("load" if weights else "build", error, config) from None


def vary_vectors(model: Any) -> None:
    """Norm weights and biases start out constant, which would hide a mistake with them."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)


def chosen_passes(options: Any) -> str:
    try:
        select(options.passes)
    except (TypeError, ValueError) as error:
        raise Failure(str(error)) from None
    return options.passes


def with_depth(config: Any, layers: int | None) -> Any:
    """A copy with only the first layers, and their entries in the lists that have one for each."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    depth = getattr(text, "num_hidden_layers", 0)
    if layers is not None and layers < depth:
        for name, setting in vars(text).items():
            if isinstance(setting, list | tuple) and len(setting) == depth and "token" not in name:
                vars(text)[name] = setting[:layers]
        if shared := getattr(text, "num_kv_shared_layers", 0):  # They are the last ones.
            text.num_kv_shared_layers = max(shared - (depth - layers), 0)
        with contextlib.suppress(AttributeError, NotImplementedError):  # It may be such a length.
            text.num_hidden_layers = layers
    return config


def decoder_layers(model: nn.Module) -> tuple[str, Sequence[nn.Module]]:
    """The name and the members of the list of modules that holds the most weights."""
    text = getattr(model, "get_decoder", lambda: model)()
    inside = {id(each) for each in text.modules()}
    lists = [
        (name, list(each))
        for name, each in model.named_modules()
        if isinstance(each, nn.ModuleList) and id(each) in inside
    ]
    sizes = {name: sum(p.numel() for m in each for p in m.parameters()) for name, each in lists}
    return max(lists, key=lambda each: sizes[each[0]], default=("", []))


def experts_of(config: Any) -> tuple[int, int] | None:
    """How many experts a token takes, and of how many."""
    text = config.get_text_config()
    names = (
        ("num_experts_per_tok", "moe_topk", "moe_k"),
        ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
    )
    chosen, total = (
        next(filter(None, (getattr(text, n, None) for n in each)), None) for each in names
    )
    return (chosen, total) if isinstance(chosen, int) and isinstance(total, int) else None


class Requests:
    """A batch and its cache, which is static where `generate()` could compile the model."""

    def __init__(self, model: Any, slots: int) -> None:
        from transformers import StaticCache

        is_static = getattr(model, "_can_compile_fullgraph", False)
        self.cache = StaticCache(model.config, max_cache_len=slots) if is_static else None
        taken = inspect.signature(model.forward).parameters  # Another name may be ignored.
        self.name = next((n for n in ("cache", "cache_params") if n in taken), "past_key_values")

    def step(self, forward: Callable[..., Any], ids: Tensor, **options: Any) -> Tensor:
        options |= {"use_cache": True} | ({} if self.cache is None else {self.name: self.cache})
        result = forward(ids.clone(memory_format=torch.contiguous_format), **options)
        self.cache = getattr(result, self.name, None)
        return result.logits


def random_ids(model: Any, batch: int, tokens: int) -> Tensor:
    vocabulary = model.get_input_embeddings().weight.shape[0]
    drawn = torch.randint(vocabulary, (batch, tokens), generator=torch.Generator().manual_seed(0))
    return drawn.to(model.device)
