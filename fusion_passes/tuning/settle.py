"""Verdicts on ops, from timing a model's whole step with and without each of them."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fusion_kernels.cards.tuning_file import Question
from fusion_kernels.cards.verdicts import ANY_OP, TOGETHER, Verdict, updated
from fusion_passes.testing.accuracy import allowed_error, relative_error

LOSS = 0.99
"""Below this a step is slower. With a closer limit, noise would turn off gains."""
_GAIN = 1.005
"""An op that is off must win by this much at some batch."""
_MAX_NOISE = 0.15
"""If rounding moves the logits further than this, they cannot tell a wrong kernel."""
_EVERYTHING = "any_rewrite"
"""Other ops are asked about only where this is on, so it needs no gain and is never turned off."""


@dataclass
class Steps:
    """One run of a model. The first three are by batch."""

    us: dict[int, float] = field(default_factory=dict)
    logits: dict[int, Tensor] = field(default_factory=dict)
    nudged: dict[int, Tensor] = field(default_factory=dict)
    """Without the passes: the logits again, once the embeddings have moved by a rounding step."""
    asked: set[Question] = field(default_factory=set)
    failure: str | None = None
    lacks_memory: bool = False
    """Whether that is the failure, which is no op's fault."""

    def has(self, op: str, paying: bool) -> bool:
        return any((each.op, each.pays) == (op, paying) for each in self.asked)

    def batches_with(self, op: str) -> list[int]:
        paying = {each.batch for each in self.asked if each.op == op and each.pays}
        return [batch for batch in self.us if paying & {batch, None}]

    def add(self, other: "Steps") -> None:
        """The same run at other batches."""
        for name in ("us", "logits", "nudged"):
            setattr(self, name, dict(sorted((getattr(self, name) | getattr(other, name)).items())))
        self.asked |= other.asked
        if not self.failure:
            self.failure, self.lacks_memory = other.failure, other.lacks_memory

    def gains_over(self, other: "Steps") -> dict[int, float]:
        return {batch: other.us[batch] / us for batch, us in self.us.items()}


Run = Callable[[list[list[Verdict] | None]], list[Steps]]
"""Runs the model under each list of verdicts, and for `None` without the passes."""


class Settling:
    """`verdicts` begins as the file's. What it turns on or off has been run as a whole."""

    def __init__(
        self,
        run: Run,
        model: str,
        verdicts: list[Verdict],
        batches: Sequence[int],
        dtype: torch.dtype,
        has_experts: bool,
    ) -> None:
        self._run, self._model, self._dtype, self._has_experts = run, model, dtype, has_experts
        self.verdicts = verdicts
        started, anything = time.monotonic(), Verdict(ANY_OP, model, None, dict.fromkeys(batches))
        self.host, self.before, self._all_on = run([None, verdicts, [*verdicts, anything]])
        self._seconds = time.monotonic() - started
        """What the next run is expected to take."""
        self.now = self.before
        self._noise = {n: self._error(x, self.host.logits[n]) for n, x in self.host.nudged.items()}
        self.tried: dict[str, dict[int, float] | str] = {}
        """For each op, what the step gains from it by batch, or why that is not known."""
        self.found: dict[str, Verdict] = {}
        """Those of `verdicts` that are new."""

    @property
    def obstacle(self) -> str | None:
        """Why nothing can be judged."""
        if self.host.failure:
            return f"the step fails without the passes ({self.host.failure})"
        if not all(0 < each <= _MAX_NOISE for each in self._noise.values()):
            return "with random weights, the logits of this model cannot tell a wrong kernel"
        return None

    def fault(self, steps: Steps) -> str | None:
        """The passes may move the logits about as far as another rounding of the input does."""
        if steps.failure:
            return f"the step failed ({steps.failure})"
        for batch, logits in self.host.logits.items():
            allowed = allowed_error(self._noise[batch], self._dtype)
            if not self._error(steps.logits[batch], logits) <= allowed:
                return f"the logits were wrong at batch {batch}"
        return None

    def _error(self, logits: Tensor, exact: Tensor) -> float:
        """A near tie gives a token other experts, so with those it is the median token's error."""
        if self._has_experts and logits.isfinite().all():
            return statistics.median(map(relative_error, logits, exact))
        return relative_error(logits, exact)

    def untried(self) -> list[str]:
        """Those without a verdict from this model come first, so that runs add up."""
        ops = {x.op for x in self.now.asked if not (x.pays and x.op == _EVERYTHING)}
        settled = {
            each.op
            for each in self.verdicts
            if each.model == self._model and each.remark != TOGETHER
        }
        return sorted(ops - self.tried.keys(), key=lambda op: (op in settled, op))

    def rounds(self, size: int, deadline: float) -> Iterator[list[str]]:
        """Yields the ops of each round, once it is over. The first round always runs."""
        if is_begun := bool(ops := self._turn_all_on()):
            yield ops
        while ops := self.untried()[:size]:
            if is_begun and time.monotonic() + self._seconds > deadline:
                break
            self._confirm(self._try(ops))
            is_begun = True
            yield ops

    def _turn_all_on(self) -> list[str]:
        """Ops gain most beside each other, and some are asked about only once another is on."""
        on = self._all_on
        if self.fault(on) or self.fault(self.before):
            return []
        gains = on.gains_over(self.before).values()
        if min(gains) < LOSS or max(gains) < _GAIN:
            return []
        new = [each for each in on.asked - self.before.asked if each.pays]
        for op in sorted({each.op for each in new}):
            cases = tuple(sorted({each.case for each in new if each.op == op}))
            if batches := on.batches_with(op):
                self.found[op] = Verdict(op, self._model, cases, dict.fromkeys(batches), TOGETHER)
        if self.found:
            self.verdicts, self.now = updated(self.verdicts, [*self.found.values()]), on
        return [*self.found]

    def _assuming(self, op: str, is_on: bool) -> list[Verdict]:
        losses = dict.fromkeys(self.host.us, None if is_on else "it is on trial")
        return [*(x for x in self.verdicts if x.op != op), Verdict(op, self._model, None, losses)]

    def _try(self, ops: Sequence[str]) -> list[Verdict]:
        """Each op is switched alone, and timed beside a run in which none is."""
        sides = [(op, x) for op in ops for x in (True, False) if self.now.has(op, not x)]
        same, *others = self._run([self.verdicts, *(self._assuming(*each) for each in sides)])
        runs = dict(zip(sides, others, strict=True))
        return [self._verdict(op, *(runs.get((op, x), same) for x in (True, False))) for op in ops]

    def _verdict(self, op: str, on: Steps, off: Steps) -> Verdict:
        asked = [each for each in self.now.asked | on.asked if each.op == op]
        verdict = Verdict(op, self._model, tuple(sorted({each.case for each in asked})), {})
        if fault := self.fault(off):
            self.tried[op] = f"even without it, {fault}"
            return verdict
        if fault := self.fault(on):
            self.tried[op] = fault = f"with it, {fault}"
            losses = dict.fromkeys(off.us, fault)
            return verdict if on.lacks_memory else replace(verdict, losses=losses, is_fault=True)
        if not (batches := on.batches_with(op)):
            self.tried[op] = "it is decided at batches that were not timed"
            return verdict
        self.tried[op] = gains = {n: x for n, x in on.gains_over(off).items() if n in batches}
        best, worst = max(gains.values()), min(gains.values())
        if best < _GAIN and op != _EVERYTHING and not self.now.has(op, True):
            return replace(verdict, remark="the step was no faster with it")
        if worst < LOSS and best > 1 / LOSS and any(each.batch is None for each in asked):
            return replace(verdict, remark="it wins at some batches, and loses at others")
        slower = {n: f"the step ran at {x:.2f}x with it at batch {n}" for n, x in gains.items()}
        return replace(verdict, losses={n: slower[n] if gains[n] < LOSS else None for n in gains})

    def _confirm(self, found: list[Verdict]) -> None:
        """Verdicts that hold one by one may clash. Then the best of them is kept, and faults."""
        faults = [each for each in found if each.is_fault]
        timed = [each for each in found if each.losses and not each.is_fault]
        agreeing = [each for each in timed if self._changes_nothing(each)]
        timed = [each for each in timed if each not in agreeing]
        fewer = [[*faults, each] for each in timed if len(timed) > 1] + [faults] * bool(timed)
        kept = agreeing + (self._adopt([faults + timed]) or self._adopt(fewer) or faults)
        left = [replace(x, losses={}, is_fault=False) for x in found if x not in kept]
        self.verdicts = updated(self.verdicts, kept + left)  # Those left only mark it as tried.
        self.found |= {each.op: each for each in kept + left}
        if faults and self.fault(self.before):  # Others could not be judged beside the fault.
            self.tried = {op: x for op, x in self.tried.items() if "even without it" not in x}

    def _changes_nothing(self, verdict: Verdict) -> bool:
        answers = {each.pays for each in self.now.asked if each.op == verdict.op}
        return len(answers | {why is None for why in verdict.losses.values()}) == 1

    def _adopt(self, choices: list[list[Verdict]]) -> list[Verdict]:
        """The fastest of them that is right, and at no batch slower than it was."""
        if not (choices := [*filter(None, choices)]):
            return []
        old, *runs = self._run([self.verdicts, *(updated(self.verdicts, x) for x in choices)])
        earlier = [each for each in (old, self.before) if not self.fault(each)]
        sound = [
            (choice, new)
            for choice, new in zip(choices, runs, strict=True)
            if not self.fault(new) and all(min(new.gains_over(x).values()) >= LOSS for x in earlier)
        ]
        kept, self.now = min(
            sound, key=lambda each: math.prod(each[1].us.values()), default=([], self.now)
        )
        return kept
