"""What `fusion-passes tune` has found for an op, by timing a model's step with and without it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from fusion_kernels.cards.problem import UNCOUNTED, Baseline, Count, Problem

_FACTS = ("mask", "fp8", "scales", "strided", "repeats_kv", "chained", "captured")
"""Stored cases are compared as text, so a fact's name and spelling are part of the file format."""


def case_of(problem: Problem, against: Baseline) -> str:
    """All that a verdict must share with a problem to hold for it, but the batch."""
    words = [against.name, str(problem.dtype), "x".join(map(str, problem.widths))]
    words += [f"rows={problem.tokens.fixed}"] * (problem.requests is not None)
    facts = {name: getattr(problem, name) for name in _FACTS}
    words += [f"{name}={x}" for name, x in facts.items() if x != Problem._field_defaults[name]]
    return " ".join(filter(None, words)).replace("torch.", "")


@dataclass(frozen=True)
class Verdict:
    op: str
    model: str
    cases: tuple[str, ...] | None
    """Those that the model's step had. While an op is on trial, `None` stands for any."""
    losses: Mapping[int, str | None]
    """For each batch that was timed, why the op is off there, or `None` if it is on."""

    def holds_for(self, op: str, case: str) -> bool:
        return op == self.op and (self.cases is None or case in self.cases)

    def loss(self, batch: Count) -> str | None:
        """A loss extends to the timed batches on either side, since the crossover is not known."""
        timed = sorted(self.losses)
        ends = [timed[0] - 1, *timed, timed[-1] + 1]
        for below, size, above in zip(ends, timed, ends[2:], strict=False):
            if (reason := self.losses[size]) and _may_lie_in(batch, below + 1, above - 1):
                return f"as tuned on {self.model}, {reason}"
        return None

    def spans(self, batch: Count) -> bool:
        """Whether every batch that will come lies among those that were timed."""
        if batch is UNCOUNTED:
            return True
        low, high = min(self.losses), max(self.losses)
        return batch.is_at_most(high) and not (low > 1 and batch.may_be_at_most(low - 1))


def _may_lie_in(batch: Count, low: int, high: int) -> bool:
    if batch is UNCOUNTED:
        return True
    return batch.may_be_at_most(high) and not (low > 1 and batch.is_at_most(low - 1))


def updated(old: Iterable[Verdict], new: Sequence[Verdict]) -> list[Verdict]:
    """A model's verdict replaces its earlier one on any of the same cases, and no other model's."""
    covered = {(x.op, x.model, case) for x in new for case in x.cases or ()}
    kept = [x for x in old if covered.isdisjoint((x.op, x.model, case) for case in x.cases or ())]
    return [*kept, *new]


def judge(verdicts: Iterable[Verdict], problem: Problem, otherwise: str | None) -> str | None:
    """Why the op does not pay. Where two models disagree, the loss counts."""
    batch = problem.tokens if problem.requests is None else problem.requests
    for verdict in verdicts:
        if reason := verdict.loss(batch):
            return reason
        if otherwise and verdict.spans(batch):
            otherwise = None
    return otherwise
