"""What `fusion-passes tune` has found for an op, by timing a model's step with and without it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from fusion_kernels.cards.problem import UNCOUNTED, Baseline, Count, Problem

ANY_OP = "*"
"""In a trial, the op of a verdict that holds for all of them."""
TOGETHER = "it was timed only together with other ops"
"""The remark on an op that is on and awaits its own trial. It explains no refusal."""
_FACTS = ("mask", "fp8", "scales", "strided", "repeats_kv", "chained", "captured")
"""Stored cases are compared as text, so a fact's name and spelling are part of the file format."""


def case_of(problem: Problem, against: Baseline) -> str:
    """All that a verdict must share with a problem to hold for it, but the batch."""
    words = [against.name, str(problem.dtype), "x".join(map(str, problem.widths))]
    words += [f"rows={problem.tokens.fixed}"] * (problem.requests is not None)
    facts = {name: getattr(problem, name) for name in _FACTS}
    words += [f"{name}={x}" for name, x in facts.items() if x != Problem._field_defaults[name]]
    return " ".join(filter(None, words)).replace("torch.", "")


def batch_of(problem: Problem) -> Count:
    return problem.tokens if problem.requests is None else problem.requests


@dataclass(frozen=True)
class Verdict:
    op: str
    model: str
    cases: tuple[str, ...] | None
    """Those that the model's step had. While an op is on trial, `None` stands for any."""
    losses: Mapping[int, str | None]
    """For each batch that was timed, why the op is off there, or `None` if it is on."""
    remark: str | None = None
    """Why the trial left the op as it was. It does not count against other models' verdicts."""
    is_fault: bool = False
    """Whether the op was wrong or failed, which turns it off in every case and at every batch."""

    def holds_for(self, op: str, case: str) -> bool:
        has_case = self.is_fault or self.cases is None or case in self.cases
        return has_case and self.op in (op, ANY_OP)

    def loss(self, batch: Count) -> str | None:
        """A loss extends to the timed batches on either side, since the crossover is not known."""
        timed = sorted(self.losses)
        for index, size in enumerate(timed):
            low = timed[index - 1] + 1 if index else size
            high = timed[index + 1] - 1 if size < timed[-1] else size
            if (reason := self.losses[size]) and (self.is_fault or _may_lie_in(batch, low, high)):
                return reason
        return None

    def spans(self, batch: Count) -> bool:
        """Whether every batch that will come lies among those that were timed."""
        if batch is UNCOUNTED or not self.losses:
            return bool(self.losses)
        low, high = min(self.losses), max(self.losses)
        return batch.is_at_most(high) and not (low > 1 and batch.may_be_at_most(low - 1))


def _may_lie_in(batch: Count, low: int, high: int) -> bool:
    if batch is UNCOUNTED:
        return True
    return batch.may_be_at_most(high) and not (low > 1 and batch.is_at_most(low - 1))


def updated(old: Iterable[Verdict], new: Sequence[Verdict]) -> list[Verdict]:
    """A model's verdict on the same cases keeps what it said of batches not timed again."""
    verdicts = [*old]
    for each in new:
        own = [x for x in verdicts if (x.op, x.model) == (each.op, each.model)]
        for earlier in own:
            if not {*(earlier.cases or ())}.isdisjoint(each.cases or ()):
                verdicts.remove(earlier)
                left = earlier.losses.keys() - each.losses.keys()
                each = replace(
                    each,
                    cases=tuple(sorted({*(earlier.cases or ()), *(each.cases or ())})),
                    losses={**earlier.losses, **each.losses},
                    is_fault=each.is_fault or (earlier.is_fault and bool(left)),
                )
        verdicts.append(each)
    return verdicts


def judge(verdicts: Iterable[Verdict], batch: Count, otherwise: str | None) -> str | None:
    """Why the op does not pay. Where two models disagree, the loss counts."""
    for verdict in verdicts:
        if reason := verdict.loss(batch):
            return f"as tuned on {verdict.model}, {reason}"
        if otherwise and verdict.spans(batch):
            otherwise = None
        elif otherwise and verdict.remark not in (None, TOGETHER):
            otherwise = f"as tuned on {verdict.model}, {verdict.remark}"
    return otherwise
