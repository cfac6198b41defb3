"""A decoder layer's graph, from running its Python on fake tensors.

The graph's inputs are the call's tensors, and then all that the layer brings itself: weights,
buffers and the names of vLLM's opaque layers. So layers of one kind give the same graph.
"""

import contextlib
import operator
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NoReturn, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree
from vllm import forward_context, ir
from vllm.utils.torch_utils import LayerName

from fusion_passes.vllm.layers import launches, streams, twins
from fusion_passes.vllm.layers.attributes import Attributes, globals_of
from fusion_passes.vllm.layers.calls import PLAIN, Call, Declined
from fusion_passes.vllm.layers.saving import Saved, small
from fusion_passes.vllm.layers.script import OtherKind, Script, key_of
from fusion_patterns.graph.nodes import aten

T = TypeVar("T")


class Leaked(Declined):
    """The layer has stored a fake tensor somewhere, and must run again to replace it."""


@dataclass
class Trace:
    module: GraphModule
    mode: FakeTensorMode
    tokens: Any
    """Symbolic, unless it is 1."""
    own: list[Any]
    """The inputs that follow the call's tensors."""
    launches: list[launches.Launch]
    results: pytree.TreeSpec
    donated: set[int]
    """The arguments that the layer uses as scratch space, and that the graph does not write."""

    def holds_for(self, tokens: int) -> bool:
        """Whether each branch on the token count, in the trace or a compile, goes as it did."""
        if isinstance(self.tokens, int):
            return tokens == self.tokens
        sizes: Any = self.mode.shape_env
        guards = sizes.produce_guards_expression([self.tokens], ignore_static=False)
        return tokens > 1 and (not guards or sizes.evaluate_guards_expression(guards, [tokens]))


@contextlib.contextmanager
def without_autograd() -> Iterator[None]:
    """vLLM's inference mode would hide views and mutations from the compiler."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def trace(layer: nn.Module, call: Call) -> Trace:
    """Raises `Declined`, with the line that stopped it. The layer is left as it was."""
    script = Script(None)
    return _guarded(layer, script, lambda: _trace(layer, call, script))


def rehearse(layer: nn.Module, call: Call, other: Trace, expected: list[str] | None) -> Script:
    """Run the layer on the sizes of `other`, whose guards get the layer's branches.

    This builds no graph, and so costs a fraction of a trace.
    """

    script = Script(expected)

    def follow() -> Script:
        with other.mode, enable_python_dispatcher():
            run = _Run(layer, call, other.tokens, script)
            run(*run.arguments)
        return script

    return _guarded(layer, script, follow)


def _guarded(layer: nn.Module, script: Script, run: Callable[[], T]) -> T:
    attributes = Attributes(layer)
    state, saved = (attributes, globals_of(layer)), Saved(small(attributes.tensors()))
    try:
        with (
            without_autograd(),
            torch.compiler.set_stance("force_eager"),
            streams.forbidden(attributes),
        ):
            result = run()
        if changed := next((each for each in state if each.have_changed()), None):
            raise Declined(f"it sets {changed.changed_name()} as it runs")
        if saved.restore():
            raise Declined("it writes to a buffer of its own, in a way that a trace cannot follow")
        if script.has_leaked():
            raise Declined("it keeps a tensor for later, outside its results")
        held = set(map(id, attributes.tensors()))
        tensors = [x for x in script.own if isinstance(x, Tensor)]
        if not all(isinstance(x, nn.Parameter) or id(x) in held for x in tensors):
            raise Declined("it reads a tensor that is neither an argument nor an attribute")
        return result
    except Declined as stop:
        kind, why = type(stop), (stop.reason, stop.source or _line(stop))
    except Exception as error:
        kind, why = Declined, (f"tracing it raised {in_words(error)}", _line(error))
    # Only here has the traceback let go of its fake tensors.
    for each in (*state, saved):
        each.restore()
    raise (Leaked if kind is not OtherKind and script.has_leaked() else kind)(*why)


def in_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"


def _line(error: BaseException) -> str:
    """The innermost line that is the model's, and not in a library or in this package."""
    libraries = {"torch", "sympy", "triton", "flashinfer", "tvm_ffi", "unittest", "contextlib.py"}
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = PurePath(frame.filename)
        is_ours = path.is_relative_to(PurePath(__file__).parents[2]) or path.name.startswith("<")
        if not is_ours and ("vllm" in path.parts or libraries.isdisjoint(path.parts)):
            return f"{path.name}:{frame.lineno}"
    return ""


class _NoStep:
    """In place of vLLM's forward context, whose values a graph would keep for ever."""

    def __getattr__(self, name: str) -> NoReturn:
        raise Declined(f"it reads the step's {name}")

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise Declined(f"it sets the step's {name}")


@contextlib.contextmanager
def _surroundings() -> Iterator[None]:
    with (
        mock.patch.object(forward_context, "_forward_context", _NoStep()),
        mock.patch.object(torch.compiler, "_is_compiling_flag", True),
        # The graph is for the capture, where a model skips its shortcuts for one step's values.
        mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: True),
        ir.enable_torch_wrap(False),  # The graph gets the kernels that vLLM would run.
    ):
        yield


class _Run:
    """One run of a layer's Python on fake tensors."""

    def __init__(self, layer: nn.Module, call: Call, tokens: Any, script: Script) -> None:
        self.layer, self.forward, self.script = layer, call.of(layer), script
        self.arguments = [layout.empty(tokens) for layout in call.layouts]
        script.number(self.arguments)

    def __call__(self, *tensors: Tensor) -> list[Any]:
        with twins.in_place() as norms, launches.recorded(self.layer) as found, _surroundings():
            with self.script:
                self.results, self.structure = pytree.tree_flatten(self.forward(tensors))
            self.norms, self.script.launches = list(norms), found
        if strange := [x for x in self.results if not isinstance(x, (Tensor, *PLAIN))]:
            raise Declined(f"it returns a {type(strange[0]).__name__}, which a trace cannot follow")
        self.script.write(self.results, repr((self.structure, found)), self.norms)
        return self.results


def _trace(layer: nn.Module, call: Call, script: Script) -> Trace:
    # Without values, `item()` raises. So does a library that asks for a tensor's address.
    sizes = ShapeEnv(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)
    with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        mode = FakeTensorMode(
            allow_fallback_kernels=False, allow_non_fake_inputs=True, shape_env=sizes,
            static_shapes=True,
        )  # fmt: skip
    tokens: Any = call.tokens
    if tokens > 1:
        source = LocalSource("tokens")
        symbol = sizes.create_symbol(tokens, source, DimDynamic.DYNAMIC)
        tokens = sizes.create_symintnode(symbol, hint=tokens, source=source)
    with mode:
        run = _Run(layer, call, tokens, script)
        module = make_fx(lambda *tensors: run(*tensors), record_stack_traces=True)(*run.arguments)
    donated = _donate(module, run.arguments, run.norms, run.results)
    _lift(module, mode, script.own)
    module.recompile()
    return Trace(module, mode, tokens, script.own, script.launches, run.structure, donated)


def _donate(
    module: GraphModule, arguments: list[Tensor], norms: list[Any], results: list[Any]
) -> set[int]:
    """An in-place norm leaves scrap in its input, and the sum in a residual that the layer returns.

    Such an argument is cloned first. Inductor then drops both the clone and the write, which would
    cost two kernels and keep the norm out of the next product.
    """
    inputs = module.graph.find_nodes(op="placeholder")
    values = dict(zip(inputs, arguments, strict=True))
    for node in module.graph.nodes:
        if str(node.target) == "_C.fused_add_rms_norm.default":
            norms.append(tuple(values.get(each) for each in node.args[:2]))
    spent = {id(x) for x, _ in norms} | {id(x) for _, x in norms} & set(map(id, results))
    donated = {index for index, x in enumerate(arguments) if id(x) in spent}
    for index in sorted(donated):
        with module.graph.inserting_after(inputs[-1]):
            clone = module.graph.call_function(aten.clone.default, (inputs[index],))
        inputs[index].replace_all_uses_with(clone, lambda user, clone=clone: user is not clone)
        clone.meta["val"] = inputs[index].meta["val"]
    return donated


def _lift(module: GraphModule, mode: FakeTensorMode, own: list[Any]) -> None:
    """Make inputs of the graph's tensors and layer names."""
    graph, lifted = module.graph, dict[Any, Node]()
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for index, x in enumerate(own):
            lifted[key_of(x)] = node = graph.placeholder(f"own_{index}")
            node.meta["val"] = mode.from_tensor(x) if isinstance(x, Tensor) else x

    def as_input(x: Any) -> Any:
        return lifted[key_of(x)] if isinstance(x, Tensor | LayerName) else x

    if graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        raise Declined("it makes a tensor from Python's values at each step")
    for node in list(graph.nodes):
        if node.op == "get_attr":
            node.replace_all_uses_with(as_input(operator.attrgetter(node.target)(module)))
            graph.erase_node(node)
        else:
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), as_input)
