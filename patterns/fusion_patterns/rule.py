"""A fusing rule: a pattern, a check and a rewrite."""

import functools
import inspect
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch._inductor import pattern_matcher as pm
from torch.fx import Node, map_arg

from fusion_kernels.runtime.op import FLOATS
from fusion_patterns.engine.matching import COMPLAINT, REWRITER, Bindings, Sought, Term, Wrapped
from fusion_patterns.engine.rewriter import Refusal, Rewriter
from fusion_patterns.engine.run import Run
from fusion_patterns.engine.step import Step
from fusion_patterns.engine.traced import FusionPattern, trace
from fusion_patterns.engine.views import reshaped
from fusion_patterns.graph.nodes import CAST, dtype, is_tensor, narrowed, same_size, shape, value
from fusion_patterns.idioms.sweeps import sweeps


class Match:
    """One place where a pattern fits.

    Each of the pattern's parameters is an attribute: a node, a number, or `None`. So is each name
    that `named` or `sized` gave. `check` may add what it has learned, for `rewrite`.
    """

    def __init__(self, rewriter: Rewriter, results: list[Any], found: dict[str, Any]) -> None:
        self.rewriter = rewriter
        self.results = results
        """The nodes of what the pattern returns."""
        vars(self).update(found)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the pattern gives nothing the name {name!r}")

    def __setattr__(self, name: str, learned: Any) -> None:
        vars(self)[name] = learned

    @staticmethod
    def tensor(node: Node) -> Tensor:
        """A fake tensor with the node's shape, strides, dtype and device."""
        return value(node)

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Put ordinary PyTorch code into the graph. It gets a tensor for each node."""
        nodes: list[Node] = []
        map_arg((args, kwargs), nodes.append)

        def on_tensors(*tensors: Tensor) -> Any:
            given = iter(tensors)
            new_args, new_kwargs = map_arg((args, kwargs), lambda _: next(given))
            return function(*new_args, **new_kwargs)

        with self.rewriter.fake_mode:
            graph = trace(on_tensors, [value(node).detach() for node in nodes]).graph
        made = dict(zip(graph.find_nodes(op="placeholder"), nodes, strict=True))
        for node in [each for each in graph.nodes if each.op not in ("placeholder", "output")]:
            if node.op != "call_function" or pm.is_mutation_op(node):
                raise Refusal("the rewrite holds a tensor of its own, or writes to one in place")
            given_args, given_kwargs = map_arg((node.args, node.kwargs), made.__getitem__)
            made[node] = self.rewriter.emit(node.target, *given_args, **given_kwargs)
        return map_arg(graph.output_node().args[0], made.__getitem__)


class Rule(Step, FusionPattern):
    """`pattern` is what matches. It is written with `terms`, and on tensors it is its own example.

    Where it fits, `check` may raise `Refusal`, and `rewrite` builds what takes its place.
    """

    def __init_subclass__(cls) -> None:
        if not hasattr(cls, "name"):
            cls.name = cls.__name__

    def get_inputs(self) -> list[Tensor]:
        """Example arguments for `pattern`, for tests. Matching does not need them."""
        raise NotImplementedError(f"{type(self).__name__} has no example inputs")

    def check(self, match: Match) -> None:
        """Raise `Refusal`, with the reason, where the rewrite would not be valid."""

    @abstractmethod
    def rewrite(self, match: Match) -> Any:
        """New nodes for the pattern's results, in their order; or a dict from old nodes to new."""

    @property
    def anchors(self) -> Sequence[Any]:  # type: ignore[override]
        return self._terms[2].anchors

    @functools.cached_property
    def _terms(self) -> tuple[dict[str, Term], list[Term], Term]:
        """The pattern's parameters, its results, and the result from which it is matched."""
        inputs = {name: Term() for name in inspect.signature(self.pattern).parameters}
        try:
            results = self.pattern(*inputs.values())
        except (AttributeError, TypeError) as error:
            raise TypeError(f"the pattern of {type(self).__name__}: {error}") from error
        results = list(results) if isinstance(results, tuple | list) else [results]
        roots = [x for x in results if isinstance(x, Term) and not isinstance(x, Sought)]
        if not (roots := [each for each in roots if each.anchors]):
            raise TypeError(f"the pattern of {type(self).__name__} returns the result of no op")
        return inputs, results, max(reversed(roots), key=lambda each: len(each.subterms()))

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if name != "_terms"}

    def replacement(self, rewriter: Rewriter, node: Node) -> dict[Node, Node] | None:
        inputs, results, root = self._terms
        reasons = []
        for rooted in root.matches(node, {REWRITER: rewriter}):
            for bound in _with_others(results, node, rooted):
                if COMPLAINT in bound:
                    reasons.append(bound[COMPLAINT])
                    continue
                found = dict.fromkeys(_names_in(results))
                found |= {name: each for name, each in bound.items() if isinstance(name, str)}
                found |= {name: bound.get(term) for name, term in inputs.items()}
                self.check(match := Match(rewriter, [bound.get(x) for x in results], found))
                return _in_place_of(match, self.rewrite(match))
        if reasons:
            raise Refusal(reasons[0])
        return None

    def register(self, pm_pass: pm.PatternMatcherPass) -> None:
        """With a matcher that knows nothing of the stages. They run at the graph's output."""

        def rewrite(match: pm.Match, *args: Any) -> None:
            Run(match.graph, [self.name], force=True).rewrite(sweeps, [self])

        whole = _WholeGraph("output", users=pm.MULTIPLE)
        pm.register_graph_pattern(whole, pass_dict=pm_pass)(rewrite)


class _WholeGraph(pm.CallFunctionVarArgs):
    op = "output"


def _names_in(results: list[Term]) -> list[str]:
    """The names that an optional part may leave without a node."""
    wrappers = [each for x in results for each in x.subterms() if isinstance(each, Wrapped)]
    return [each.options[0] for each in wrappers if each.how.__name__ == "named"]


def _with_others(results: list[Term], root: Node, bound: Bindings) -> Iterator[Bindings]:
    """Find the results that matching the root has not."""
    findable = (each for each in results if each.anchors or isinstance(each, Sought))
    wanted = next((each for each in findable if each not in bound), None)
    if wanted is None:
        yield bound
        return
    rewriter = bound[REWRITER]
    taken = [bound.get(each) for each in results]
    try:
        for node in wanted.search(rewriter, root) if isinstance(wanted, Sought) else _around(root):
            if node not in taken and rewriter.is_live(node):
                for each in wanted.matches(node, bound):
                    yield from _with_others(results, root, each)
    except Refusal as refusal:
        raise Refusal(bound.get(COMPLAINT, str(refusal))) from None  # The first reason stands.


def _around(node: Node) -> Iterator[Node]:
    before, after = node.prev, node.next
    while before.op != "root" or after.op != "root":
        yield from (each for each in (before, after) if each.op == "call_function")
        before = before if before.op == "root" else before.prev
        after = after if after.op == "root" else after.next


def _in_place_of(match: Match, new: Any) -> dict[Node, Node] | None:
    """Pair new nodes with the old results, in whose shapes and dtypes they are put."""
    if new is None or isinstance(new, dict):
        return new
    replaced, rewriter = {}, match.rewriter
    for old, each in zip(match.results, [new] if is_tensor(new) else new, strict=False):
        if old is None or each is None:
            continue
        if not same_size(value(old).numel(), value(each).numel()):
            raise Refusal("the fused result would have another shape or dtype")
        old = old if dtype(old) == dtype(each) else narrowed(old)
        if dtype(each).itemsize < dtype(old).itemsize:
            raise Refusal(f"the rewrite gives {dtype(each)}, where the graph has {dtype(old)}")
        if dtype(old) != dtype(each) and dtype(old) in FLOATS:
            each = rewriter.emit(CAST, each, dtype(old))
        replaced[old] = reshaped(rewriter, each, shape(old))
    return replaced
