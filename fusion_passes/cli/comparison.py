"""A model's logits with the passes, without them and in a higher precision; and who is at fault."""

import bisect
import copy
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusion_passes.cli.models import Requests, experts_of, random_ids
from fusion_passes.cli.outcome import Failure, progress
from fusion_passes.compile.dry_run import compile_afresh
from fusion_passes.origins import module_path, source_line
from fusion_passes.pipeline import Pipeline
from fusion_passes.testing import RecordingBackend, relative_error
from fusion_passes.testing.accuracy import allowed_error


@dataclass
class Errors:
    """Relative to the higher precision, for one kind of step."""

    step: str
    fused: float
    unfused: float
    allowed: float

    @property
    def agrees(self) -> bool:
        return self.fused <= self.allowed


@dataclass
class Fault:
    pass_name: str
    module: str
    source: str
    node: str


class Comparison:
    """A prefill, then decode steps, on random tokens. Several `rounds` of them are pooled."""

    def __init__(
        self, model: Any, batch: int = 1, prompt: int = 33, decodes: int = 7, rounds: int = 1
    ) -> None:
        self.model, self.prompt, self.batch = model, prompt, batch
        self.ids = random_ids(model, rounds * batch, prompt + decodes)
        self.precision = torch.float64 if model.dtype == torch.float32 else torch.float32
        wide = copy.deepcopy(model).to(self.precision)
        if self.precision == torch.float64 and experts_of(model.config):
            wide.set_experts_implementation("eager")  # The grouped product has no float64.
        self.exact, self.unfused = self._logits(wide, wide), self._logits(model, model)
        for logits in (*self.exact.values(), *self.unfused.values()):
            if not (logits < torch.inf).all():
                raise Failure("even without the passes the logits hold NaN or inf")

    def _logits(self, model: Any, forward: Callable[..., Any]) -> dict[str, Tensor]:
        prefills, decodes = [], list[Tensor]()
        for ids in self.ids.split(self.batch):
            requests = Requests(model, ids.shape[1] + 8)
            pieces = ids[:, : self.prompt], *ids[:, self.prompt :].split(1, 1)
            with torch.no_grad():
                if requests.cache is not None:  # It gets its memory at the first write.
                    requests.step(model, ids[:, -1:])
                first, *others = (requests.step(forward, x).flatten(0, 1).clone() for x in pieces)
            prefills.append(first)
            decodes += others
        return {"prefill": torch.cat(prefills), "decode": torch.cat(decodes)}

    def errors(self, backend: Any) -> list[Errors]:
        torch.compiler.reset()
        # A cache's length may change with each step, which must not compile each of them.
        dynamic = None if self.ids.shape[1] > self.prompt + 1 else False
        found, fused = [], self._logits(self.model, compile_afresh(self.model, backend, dynamic))
        for step, exact in self.exact.items():
            ours, theirs = (self._error(each[step], exact) for each in (fused, self.unfused))
            found.append(Errors(step, ours, theirs, allowed_error(theirs, self.model.dtype)))
        return found

    def _error(self, logits: Tensor, exact: Tensor) -> float:
        """A near tie gives a token other experts, so with those it is the median token's error."""
        is_open = ~exact.isneginf()  # Some models rule tokens out with -inf.
        logits, exact = (torch.where(is_open, each, 0) for each in (logits, exact))
        if experts_of(self.model.config) and logits.isfinite().all():
            return statistics.median(map(relative_error, logits, exact))
        return relative_error(logits, exact)

    def find_fault(self, passes: str | Iterable[Any], force: bool) -> Fault | str:
        """The first site after which the logits disagree, or in words why no site is to blame."""

        def attempt(limit: int | None) -> tuple[bool, list[Fault]]:
            progress(f"Trying with {'all' if limit is None else f'the first {limit}'} sites")
            backend = RecordingBackend()
            backend.pipeline = pipeline = _FirstSites(passes, force, limit)
            return all(each.agrees for each in self.errors(backend)), pipeline.sites

        agrees, sites = attempt(None)
        if agrees:
            return "the rewritten graphs are right op by op, so it arises in Inductor's code"
        limit = bisect.bisect(range(len(sites)), False, key=lambda n: not attempt(n)[0])
        return sites[limit - 1] if limit else "the compiled graphs are off before any site is fused"


class _FirstSites(Pipeline):
    def __init__(self, passes: str | Iterable[Any], force: bool, limit: int | None) -> None:
        super().__init__(passes, force)
        self.limit, self.sites = limit, list[Fault]()

    def admits(self, name: str, node: Node) -> bool:
        if is_admitted := len(self.sites) != self.limit:
            self.sites.append(Fault(name, module_path(node), source_line(node), node.name))
        return is_admitted
