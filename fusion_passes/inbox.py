"""How a compile's report reaches its pass, also when Inductor's cache is hit and no pass runs.

Inductor stores the counters that moved during a compile with the result, and moves them again on
a hit. So a report travels as a counter's name, after a prefix that equal passes have in common.
"""

from typing import Any
from weakref import WeakValueDictionary

from torch._dynamo.utils import counters

from fusion_passes.report import Report

_POSTED = "fusion_passes"
"""The group of counters for reports that reached their inbox without the cache."""
_claims: WeakValueDictionary[str, "Inbox"] = WeakValueDictionary()


class Inbox:
    """The reports of one pass."""

    def __init__(self) -> None:
        self.kept, self._unread = Report(), Report()

    def __deepcopy__(self, memo: dict[int, Any]) -> "Inbox":
        """Inductor copies its config, and the pass with it."""
        return self

    def claim(self, prefix: str) -> None:
        """Before a compile: later cache hits under `prefix` are this one's."""
        if _claims.get(prefix) is not self:
            _deliver(prefix)
            _claims[prefix] = self

    def post(self, prefix: str, report: Report) -> None:
        """During a compile, when no counter may be removed: Inductor has yet to store it."""
        self._unread.add(report)
        for group in ("inductor", _POSTED):
            counters[group][prefix + report.to_json()] += 1

    def take(self, prefix: str) -> Report:
        _deliver(prefix)
        taken, self._unread = self._unread, Report()
        return taken


def _deliver(prefix: str) -> None:
    """Give the reports of cache hits to the inbox that claimed them, if it still exists."""
    inbox = _claims.get(prefix) or Inbox()
    for name in [name for name in counters["inductor"] if name.startswith(prefix)]:
        for _ in range(counters["inductor"].pop(name) - counters[_POSTED].pop(name, 0)):
            inbox._unread.add(Report.from_json(name.removeprefix(prefix)))
