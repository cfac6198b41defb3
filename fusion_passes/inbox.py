"""How a compile's report reaches its pass, also when Inductor's cache is hit and no pass runs.

Inductor stores the counters that moved during a compile with the result, and moves them again on
a hit. So a report travels as a counter's name, after a prefix that equal passes have in common.
"""

from typing import Any
from weakref import WeakValueDictionary

from torch._dynamo.utils import counters

from fusion_passes.report import Report

_claims: WeakValueDictionary[str, "Inbox"] = WeakValueDictionary()


class Inbox:
    """The reports of one pass that have not been read."""

    def __init__(self) -> None:
        self._unread = Report()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Inbox":
        """Inductor copies its config, and the pass with it."""
        return self

    def claim(self, prefix: str) -> None:
        """From now on, reports under `prefix` are this one's. Earlier ones are not."""
        if (earlier := _claims.get(prefix)) is not self:
            (earlier or Inbox())._collect(prefix)
            _claims[prefix] = self

    def post(self, prefix: str, report: Report) -> None:
        self.claim(prefix)
        counters["inductor"][prefix + report.to_json()] += 1

    def take(self, prefix: str) -> Report:
        if _claims.get(prefix) is self:
            self._collect(prefix)
        taken, self._unread = self._unread, Report()
        return taken

    def _collect(self, prefix: str) -> None:
        for name in [name for name in counters["inductor"] if name.startswith(prefix)]:
            for _ in range(counters["inductor"].pop(name)):
                self._unread.add(Report.from_json(name.removeprefix(prefix)))
