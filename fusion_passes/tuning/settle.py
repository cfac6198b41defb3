"""Verdicts on ops, from timing a model's whole step with and without each of them."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fusion_kernels.cards.verdicts import Verdict, updated
from fusion_passes.testing.accuracy import allowed_error, relative_error

_GAIN = 1.005
"""An op that is off must win by this much at some batch."""
_LOSS = 0.99
"""Below this an op is off at that batch. With a closer limit, noise would turn off gains."""
_EVERYTHING = "any_rewrite"
"""It is asked for all models and batches at once, so one model's loss must not turn it off."""


@dataclass
class Steps:
    """One run of a model. The first three are by batch."""

    us: dict[int, float] = field(default_factory=dict)
    logits: dict[int, Tensor] = field(default_factory=dict)
    nudged: dict[int, Tensor] = field(default_factory=dict)
    """Without the passes: the logits again, once the embeddings have moved by a rounding step."""
    asked: set[tuple[str, str, bool]] = field(default_factory=set)
    """As in `Trial`."""
    failure: str | None = None

    @property
    def answers(self) -> set[tuple[str, bool]]:
        return {(op, pays) for op, _, pays in self.asked}

    def gains_over(self, other: "Steps") -> dict[int, float]:
        return {batch: other.us[batch] / us for batch, us in self.us.items()}


Run = Callable[[list[list[Verdict] | None]], list[Steps]]
"""Runs the model under each list of verdicts, and for `None` without the passes."""


class Settling:
    """`verdicts` begins as the file's, and is only replaced by a list that has been run."""

    def __init__(
        self, run: Run, model: str, verdicts: list[Verdict], dtype: torch.dtype, has_experts: bool
    ) -> None:
        self._run, self._model, self._dtype, self._has_experts = run, model, dtype, has_experts
        self.verdicts = verdicts
        self.host, self.before = run([None, verdicts])
        self.now = self.before
        if not all(each.isfinite().all() for each in self.host.logits.values()):
            self.host.failure = "the logits hold NaN or inf"
        self.tried: dict[str, dict[int, float] | str] = {}
        """For each op, what the step gains from it by batch, or why that is not known."""
        self.found: dict[str, Verdict] = {}
        """Those of `verdicts` that are new."""

    def fault(self, steps: Steps) -> str | None:
        """The passes may move the logits about as far as another rounding of the input does."""
        if steps.failure:
            return f"the step failed ({steps.failure})"
        for batch, logits in self.host.logits.items():
            allowed = allowed_error(self._error(self.host.nudged[batch], logits), self._dtype)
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
        ops = {op for op, pays in self.now.answers if not (pays and op == _EVERYTHING)}
        settled = {each.op for each in self.verdicts if each.model == self._model}
        return sorted(ops - self.tried.keys(), key=lambda op: (op in settled, op))

    def rounds(self, size: int, deadline: float) -> Iterator[list[str]]:
        """Yields the ops of each round, once it is over. The first round always runs."""
        while ops := self.untried()[:size]:
            self._confirm(self._try(ops))
            yield ops
            if time.monotonic() > deadline:
                break

    def _assuming(self, op: str, is_on: bool) -> list[Verdict]:
        losses = dict.fromkeys(self.host.us, None if is_on else "it is on trial")
        return [*(x for x in self.verdicts if x.op != op), Verdict(op, self._model, None, losses)]

    def _try(self, ops: Sequence[str]) -> list[Verdict]:
        """Each op is switched alone, and timed beside a run in which none is."""
        now, found = self.now, []
        sides = [(op, x) for op in ops for x in (True, False) if (op, not x) in now.answers]
        same, *others = self._run([self.verdicts, *(self._assuming(*each) for each in sides)])
        by_side = dict(zip(sides, others, strict=True))
        for op in ops:
            on, off = (by_side.get((op, x), same) for x in (True, False))
            if fault := self.fault(off):  # Then nothing can be laid to this op.
                self.tried[op] = f"without it, {fault}"
                continue
            losses: dict[int, str | None]
            if fault := self.fault(on):
                self.tried[op] = fault = f"with it, {fault}"
                losses = dict.fromkeys(off.us, fault)
            elif (op, True) not in on.answers:
                self.tried[op] = "one graph serves these batches and others, which were not timed"
                continue
            else:
                self.tried[op] = gains = on.gains_over(off)
                losses = _losses(gains, was_on=(op, True) in now.answers)
            cases = {case for each, case, _ in now.asked | on.asked if each == op}
            found.append(Verdict(op, self._model, tuple(sorted(cases)), losses))
        return found

    def _confirm(self, found: list[Verdict]) -> None:
        """Verdicts that hold one by one may clash. Then only those that turn an op off are kept."""
        off = [each for each in found if all(each.losses.values())]
        for kept in filter(None, [found] + [off] * (off != found)):
            verdicts = updated(self.verdicts, kept)
            old, new = self._run([self.verdicts, verdicts])
            if self.fault(new):
                continue
            if was_faulty := self.fault(old):  # The others could not be judged beside the fault.
                self.tried = {
                    each.op: self.tried[each.op] for each in (*self.found.values(), *kept)
                }
            if was_faulty or min(new.gains_over(old).values()) >= _LOSS:
                self.verdicts, self.now = verdicts, new
                self.found |= {each.op: each for each in kept}
                return


def _losses(gains: dict[int, float], was_on: bool) -> dict[int, str | None]:
    if not was_on and max(gains.values()) < _GAIN:
        return dict.fromkeys(gains, "the step was no faster with it")
    return {
        batch: f"the step ran at {gain:.2f}x with it at batch {batch}" if gain < _LOSS else None
        for batch, gain in gains.items()
    }
