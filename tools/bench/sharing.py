"""What lets many large jobs prepare at once: shared weights, and shared autotuning."""

import contextlib
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from tools import models
from tools.bench.jobs import choices

_DISTINCT_BYTES = 2**28
"""Of each shape of weight: five times Hopper's L2 cache, so no layer finds its weights there."""


@contextlib.contextmanager
def shared_weights() -> Iterator[None]:
    """With `--share-weights`, later layers that are built here take earlier layers' memory."""
    kept: dict[Any, list[Tensor]] = defaultdict(list)
    seen: Counter[Any] = Counter()

    def share(module: nn.Module, name: str, weight: nn.Parameter | None) -> None:
        if weight is None or weight.is_meta or not choices().share_weights:
            return
        key = name, type(weight), weight.shape, weight.stride(), weight.dtype, weight.device
        fewest = 4 if weight.dim() == 3 else 1  # A step may read only a few of the experts.
        if len(copies := kept[key]) >= fewest and len(copies) * weight.nbytes >= _DISTINCT_BYTES:
            weight.data = copies[seen[key] % len(copies)]
        elif weight.nbytes >= 2**20:
            copies.append(weight.data)
        seen[key] += 1

    with nn.modules.module.register_module_parameter_registration_hook(share):
        yield
    kept.clear()
    torch.cuda.empty_cache()


def share_dummy_weights() -> None:
    """In the models that vLLM loads from now on."""
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    DummyModelLoader.load_model = shared_weights()(DummyModelLoader.load_model)


def saved_bytes(model: nn.Module) -> int:
    weights = [x for x in model.parameters() if not x.is_meta]
    return sum(x.nbytes for x in weights) - sum({x.data_ptr(): x.nbytes for x in weights}.values())


def gigabytes(model: str, layers: int | None = None, size: float = 1) -> float:
    """About what the weights take, with the layers at `size` times 16 bits."""
    ends = models.embedding_gigabytes(model)
    middle = size * (models.gigabytes(model, layers) - ends)
    if not choices().share_weights:
        return ends + middle
    is_mixture = model in models.MOE_SHAPES | models.LATENT_SHAPES
    return models.embedding_gigabytes(model, tied=True) + min(middle, 1.6 + 5 * size * is_mixture)


def share_autotuning() -> None:
    """Processes that tune one Triton kernel compile its settings between them, and choose alike."""
    from triton.runtime.autotuner import Autotuner

    look_up = Autotuner.check_disk_cache

    def miss() -> None:
        raise LookupError

    def check(tuner: Any, key: Any, configs: list[Any], benchmark: Callable[[], None]) -> bool:
        with contextlib.suppress(LookupError):
            return look_up(tuner, key, configs, miss)
        in_order = configs.copy()
        random.SystemRandom().shuffle(configs)
        benchmark()
        configs[:] = in_order
        return look_up(tuner, key, configs, lambda: None)  # The first to get here decides.

    Autotuner.check_disk_cache = check
