"""`fusion.sample`: from logits to a token for each row, without sorting the vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusion_kernels.runtime.device_functions import ASSERTING
from fusion_kernels.runtime.launch import Plan, cdiv, next_power_of_2
from fusion_kernels.runtime.op import Empty, Op, register, require, require_float, widen
from fusion_kernels.runtime.rows import strides_of
from fusion_kernels.sampling.kernels import LEAST_SCALE, block_kernel
from fusion_kernels.sampling.race import UNDRAWABLE, winner_kernel
from fusion_kernels.sampling.shortlist import TOKEN_BITS, shortlist_kernel

WIDEST = 2**TOKEN_BITS.value
SMALL_TOP_K = 128
_GROUPS = 512
"""The most maxima of a row, for its shortlist. It has over half as many, which is twice that k."""
_BITS = {torch.bfloat16: 16, torch.float16: 19}
"""The top bits of a float32 that such a value can set."""
_LOW_WORD = 2**32 - 1
_INTEGERS = (torch.int32, torch.int64)


@dataclass(frozen=True)
class SampleConfig:
    block: int = 2048
    num_warps: int = 4
    count_digit: int = 4
    """The bits that a launch settles of where top-k ends."""
    mass_digit: int = 4
    """The same for top-p."""
    shortlist_warps: int = 8


def sample_config(width: int) -> SampleConfig:
    return SampleConfig(block=min(max(next_power_of_2(width), 256), SampleConfig.block))


@register
@dataclass
class Sample(Op):
    """Returns the tokens, and whether each row could be drawn from. A row that cannot gives 0.

    With `noise` or `seeds` the token with the largest probability / waiting time wins. Without them
    it is `argmax`. Each setting is one value, or one for each row.
    """

    schema = (
        "sample(Tensor logits, Tensor? noise=None, Tensor? seeds=None, Tensor? temperature=None, "
        "Tensor? top_k=None, Tensor? top_p=None, Tensor? min_p=None, Tensor? seen=None, "
        "Tensor? penalty=None, Tensor? earliest=None, Tensor? step=None, bool check_rows=False, "
        "bool small_top_k=False) -> (Tensor, Tensor)"
    )

    logits: Tensor
    noise: Tensor | None = None
    seeds: Tensor | None = None
    temperature: Tensor | None = None
    top_k: Tensor | None = None
    top_p: Tensor | None = None
    min_p: Tensor | None = None
    seen: Tensor | None = None
    penalty: Tensor | None = None
    earliest: Tensor | None = None
    step: Tensor | None = None
    check_rows: bool = False
    """Whether a row that cannot be drawn from fails, as it does in `multinomial`."""
    small_top_k: bool = False
    """Whether `top_k` is expected to be at most `SMALL_TOP_K`. Only the speed depends on it."""

    @property
    def draws(self) -> bool:
        return self.noise is not None or self.seeds is not None

    def check(self) -> None:
        shape = self.logits.shape
        require(len(shape) == 2, "logits must be [rows, vocabulary], not {}", shape)
        require(0 < shape[1] <= WIDEST, "the vocabulary must have 1 to 2**20 tokens")
        require(self.noise is None or self.seeds is None, "noise and seeds exclude each other")
        require((self.seen is None) == (self.penalty is None), "seen and penalty go together")
        require(self.earliest is None or self.step is not None, "earliest needs step")
        shapes: dict[str, list[Any]] = {"logits": [shape], "noise": [shape], "seen": [shape]}
        shapes |= {"seeds": [(shape[0], 2)], "earliest": [shape[1:]], "step": [()]}
        for name, x in self.tensors():
            allowed = shapes.get(name, [(), shape[:1]])
            fits = any(x.dim() == len(each) and x.shape == each for each in allowed)
            require(fits, "{} must have shape {}, not {}", name, list(allowed[-1]), x.shape)
            if name in ("seeds", "top_k", "earliest", "step"):
                require(x.dtype in _INTEGERS, "{} must be int32 or int64, not {}", name, x.dtype)
            elif name == "seen":
                require(x.dtype == torch.bool, "seen must be bool, not {}", x.dtype)
            else:
                require_float(**{name: x})
            is_idle = name in ("temperature", "top_k", "top_p", "min_p") and not self.draws
            require(not is_idle, "{} needs noise or seeds", name)

    def outputs(self, empty: Empty) -> tuple[Tensor, Tensor]:
        rows = self.logits.shape[:1]
        return empty(rows, torch.int64), empty(rows, torch.bool)

    def reference(self) -> tuple[Tensor, Tensor]:
        if not self.draws:
            return self.scores().argmax(-1), torch.ones_like(self.logits[:, 0], dtype=torch.bool)
        weights, is_valid = self.weights()
        if self.check_rows:
            torch._assert_async(is_valid.all(), UNDRAWABLE.value)
        times = self._waiting_times() if self.noise is None else self.noise
        return (weights / times).argmax(-1) * is_valid, is_valid

    def scores(self) -> Tensor:
        x = widen(self.logits)
        if self.seen is not None and self.penalty is not None:
            factor = widen(self.penalty)[..., None]
            x = torch.where(self.seen, torch.where(x < 0, x * factor, x / factor), x)
        if self.earliest is not None and self.step is not None:
            x = x.masked_fill(self.step < self.earliest, -torch.inf)
        return x

    def weights(self) -> tuple[Tensor, Tensor]:
        """Probabilities over their row's largest, and 0 for what top-k, top-p and min-p remove.

        Top-k keeps all that tie with its last. Of those that tie where top-p ends, the highest
        token ids stay, as in transformers where its sort is stable.
        """
        x, scale = self.scores(), torch.ones((), dtype=torch.float32, device=self.logits.device)
        if self.temperature is not None:
            scale = 1 / widen(self.temperature)[..., None]
            x, scale = torch.where(scale < 0, -x, x), scale.abs().clamp(min=LEAST_SCALE.value)
        peak, (rows, width) = x.amax(-1, keepdim=True), x.shape
        weights = ((x - peak) * scale).exp()
        if self.top_k is not None or self.top_p is not None:
            ordered, order = x.sort(stable=True)
        if self.top_k is not None:
            last = (width - self.top_k.long().clamp(1, width))[..., None].expand(rows, 1)
            weights = weights.masked_fill(x < ordered.gather(1, last), 0)
        if self.top_p is not None:
            falling = weights.gather(1, order := order.flip(1)).double()
            goal = (self.top_p[..., None] * falling.sum(-1, keepdim=True)).clamp(min=1)
            is_cut = _sums_before(falling) >= goal
            weights = weights.masked_fill(is_cut.scatter(1, order, is_cut), 0)
        if self.min_p is not None:
            weights = weights.masked_fill(weights < self.min_p[..., None].clamp(max=1), 0)
        return weights, (peak * scale).isfinite()[:, 0]

    def _waiting_times(self) -> Tensor:
        """Exponential, from a hash of the row's two 32-bit seeds, the step and the token."""
        assert self.seeds is not None
        seeds = self.seeds.long() + (0 if self.step is None else self.step)
        first, second = _mix(seeds & _LOW_WORD).split(1, dim=1)
        tokens = torch.arange(self.logits.shape[1], device=seeds.device)
        bits = _mix(_mix((tokens + first) & _LOW_WORD) ^ second)
        return -(-((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)).log1p()

    def launch(self, plan: Plan, config: SampleConfig | None = None) -> tuple[Tensor, Tensor]:
        (tokens, valid), (rows, width) = self.outputs(plan.empty), self.logits.shape
        config = config or sample_config(width)
        blocks = cdiv(width, config.block)
        # Penalised scores lie over half a step of the dtype apart, which takes one more bit. A
        # second tells them from the others.
        bits = min(_BITS.get(self.logits.dtype, 32) + 2 * (self.seen is not None), 32)
        has_shortlist = self.small_top_k and self.top_k is not None
        groups = min(_GROUPS // next_power_of_2(blocks), config.block)
        stages = [("peak", 0)] if self.draws and (has_shortlist or self.top_k is None) else []

        def search(stage: str, digit: int) -> Tensor:
            places = cdiv(bits, digit)
            stages.extend((stage, place) for place in reversed(range(places)))
            return plan.empty((rows, places, blocks + 1, 2**digit), torch.float32)

        given: dict[str, Any] = dict(vars(self))
        if self.draws:
            given["peaks"] = plan.empty((rows, blocks), torch.float32)
        if has_shortlist:
            given["maxima"] = plan.empty((rows, blocks, groups), torch.int32)
            given["entries"] = plan.empty((rows, width), torch.int64)
            given["masses"] = plan.empty((rows, width), torch.float64)
            given["lengths"] = plan.empty((rows,), torch.int32)
        else:
            given["counts"] = None if self.top_k is None else search("count", config.count_digit)
            given["masses"] = None if self.top_p is None else search("weigh", config.mass_digit)
        leaders = plan.empty((rows, 1 if has_shortlist else blocks), torch.int64)
        tables = self.logits, self.noise, self.seeds, self.seen, self.earliest
        settings = self.temperature, self.top_k, self.top_p, self.min_p, self.penalty
        given |= {
            "strides": tuple(stride for x in tables for stride in strides_of(x, 2)),
            "setting_strides": tuple(strides_of(x, 1)[0] for x in settings),
            "leaders": leaders, "valid": valid, "tokens": tokens,
            "WIDTH": width, "BITS": bits, "BLOCK": config.block, "GROUPS": groups,
            "COUNT_DIGIT": config.count_digit, "MASS_DIGIT": config.mass_digit,
            "COUNT": leaders.shape[1], "CHECK": self.check_rows,
        }  # fmt: skip

        def run(kernel: Any, programs: int, **others: Any) -> None:
            arguments = {name: given.get(name) for name in kernel.arg_names}
            plan.kernel(kernel, programs, **arguments | others)

        for stage, place in (*stages, ("enlist" if has_shortlist else "race", 0)):
            run(block_kernel, rows * blocks, STAGE=stage, place=place, num_warps=config.num_warps)
        if has_shortlist:
            run(shortlist_kernel, rows, num_warps=config.shortlist_warps)
        run(winner_kernel, rows, num_warps=1, **(ASSERTING if self.check_rows else {}))
        return tokens, valid


def _sums_before(x: Tensor) -> Tensor:
    """Along each row, in two levels. On a GPU, Inductor 2.11 fails to compile one long scan."""
    width = x.shape[1]
    parts = F.pad(x[:, :-1], (1, -width % 1024)).unflatten(1, (-1, 1024)).cumsum(2)
    return (parts + F.pad(parts[:, :-1, -1:], (0, 0, 1, 0)).cumsum(1)).flatten(1)[:, :width]


def _mix(word: Tensor) -> Tensor:
    """A permutation of 32-bit words. They are held in int64, where no product overflows."""
    for _ in range(2):
        word = ((word ^ (word >> 16)) * 0x45D9F3B) & _LOW_WORD
    return word ^ (word >> 16)
