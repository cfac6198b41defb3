"""A decoder layer's graph, from running its Python on fake tensors.

The graph's inputs are the call's tensors, and then all that the layer brings itself: weights,
buffers and the names of vLLM's opaque layers. So layers of one kind give the same graph.
"""

import contextlib
import gc
import traceback
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn
from torch._dynamo.source import LocalSource
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from vllm import forward_context, ir
from vllm.utils.torch_utils import LayerName

from fusion_passes.vllm.layers import launches, twins
from fusion_passes.vllm.layers.calls import PLAIN, Attributes, Call, Declined
from fusion_patterns.graph.nodes import aten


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
    results: pytree.TreeSpec
    donated: set[int]
    """The arguments that the layer uses as scratch space, and that the graph does not write."""

    def holds_for(self, tokens: int) -> bool:
        """Whether each branch on the number of tokens, in the trace or a compile, goes as it did."""
        if isinstance(self.tokens, int):
            return tokens == self.tokens
        sizes: Any = self.mode.shape_env
        guards = sizes.produce_guards_expression([self.tokens], ignore_static=False)
        return tokens > 1 and (not guards or sizes.evaluate_guards_expression(guards, [tokens]))

    def kind(self) -> str:
        """The same for two traces only if they compute the same from their inputs."""
        numbers = {node: f"%{index}" for index, node in enumerate(self.module.graph.nodes)}
        lines: list[Any] = [self.results, [type(each) for each in self.own]]
        for node in numbers:
            if node.op != "placeholder":
                given = torch.fx.map_arg((node.args, node.kwargs), numbers.__getitem__)
                lines.append((node.target, given, launches.launch_of(node)))
            elif isinstance(x := node.meta["val"], Tensor):
                lines.append((x.shape, x.stride(), x.storage_offset(), x.dtype, x.device))
        return repr(lines)


@contextlib.contextmanager
def without_autograd() -> Iterator[None]:
    """vLLM's inference mode would hide views and mutations from the compiler."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def trace(layer: nn.Module, call: Call) -> Trace:
    """Raises `Declined`, with the line that stopped it. The layer is left as it was."""
    attributes = Attributes(layer)
    try:
        with without_autograd():
            traced = _trace(layer, call, ops := _Ops())
        if attributes.have_changed():
            raise Declined("it changes its own attributes as it runs")
        if ops.have_leaked():
            raise Leaked("it keeps a tensor for later, outside its results")
        buffers = [
            x for x in traced.own if isinstance(x, Tensor) and not isinstance(x, nn.Parameter)
        ]
        if not all(map(attributes.include, buffers)):
            raise Declined("it reads a tensor that is neither an argument nor an attribute")
    except Declined as stop:
        attributes.restore()
        raise type(stop)(stop.reason, stop.source or _line(stop)) from None
    except Exception as error:
        attributes.restore()
        raise Declined(f"tracing it raised {in_words(error)}", _line(error)) from error
    return traced


def in_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:160]}"


def _line(error: BaseException) -> str:
    """The innermost line that is the model's, and not in a library or in this folder."""
    libraries = {"torch", "triton", "flashinfer", "tvm_ffi", "unittest", "contextlib.py"}
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = PurePath(frame.filename)
        is_ours = path.parent == PurePath(__file__).parent or path.name.startswith("<")
        if not is_ours and ("vllm" in path.parts or libraries.isdisjoint(path.parts)):
            return f"{path.name}:{frame.lineno}"
    return ""


class _NoStep:
    """In place of vLLM's forward context, whose values a graph would keep for ever."""

    def __getattr__(self, name: str) -> NoReturn:
        raise Declined(f"it reads the step's {name}")

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        raise Declined(f"it sets the step's {name}")


class _Ops(TorchDispatchMode):
    """Sees each op that the layer calls."""

    def __init__(self) -> None:
        super().__init__()
        self.aliases: dict[int, Tensor] = {}
        self.results: list[weakref.ref[Tensor]] = []

    def have_leaked(self) -> bool:
        if any(each() is not None for each in self.results):
            gc.collect()
        return any(each() is not None for each in self.results)

    def plain(self, x: nn.Parameter) -> Tensor:
        """A fake tensor cannot be made of vLLM's subclasses of `Parameter`, only of an alias."""
        is_wrapper = type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if type(x) is nn.Parameter or is_wrapper:
            return x
        if id(x) not in self.aliases:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                self.aliases[id(x)] = nn.Parameter(x.data, requires_grad=False)
        return self.aliases[id(x)]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(nn.Parameter, self.plain, (args, kwargs or {}))
        result = op(*args, **kwargs)
        self.results += [
            weakref.ref(x) for x in pytree.tree_leaves(result) if isinstance(x, Tensor)
        ]
        return result


def _no_streams(*args: Any, **kwargs: Any) -> NoReturn:
    raise Declined("it orders work between streams")


@contextlib.contextmanager
def _surroundings() -> Iterator[None]:
    with (
        mock.patch.object(forward_context, "_forward_context", _NoStep()),
        mock.patch.object(torch.compiler, "_is_compiling_flag", True),
        mock.patch.object(torch.cuda, "set_stream", _no_streams),
        mock.patch.object(torch.cuda.Event, "record", _no_streams, create=True),
        mock.patch.object(torch.cuda.Event, "wait", _no_streams, create=True),
        ir.enable_torch_wrap(False),  # The graph gets the kernels that vLLM would run.
        launches.recorded(),
    ):
        yield


def _trace(layer: nn.Module, call: Call, ops: _Ops) -> Trace:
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
        arguments = [layout.empty(tokens) for layout in call.layouts]
    ops.results += map(weakref.ref, arguments)
    found: dict[str, Any] = {}

    def run(*tensors: Tensor) -> list[Any]:
        with ops:
            results = call.on(type(layer).forward.__get__(layer), tensors)
        found["results"], found["structure"] = pytree.tree_flatten(results)
        if strange := [x for x in found["results"] if not isinstance(x, (Tensor, *PLAIN))]:
            raise Declined(f"it returns a {type(strange[0]).__name__}, which a trace cannot follow")
        return found["results"]

    eagerly = torch.compiler.set_stance("force_eager")
    with eagerly, twins.in_place() as norms, _surroundings(), mode:
        module = make_fx(run, record_stack_traces=True)(*arguments)
        donated = _donate(module, arguments, norms, found.pop("results"))
    own = _lift(module, mode)
    module.recompile()
    return Trace(module, mode, tokens, own, found["structure"], donated)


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


def _lift(module: GraphModule, mode: FakeTensorMode) -> list[Any]:
    """Turn the graph's tensors and layer names into inputs, and return them."""
    graph, own = module.graph, list[Any]()
    lifted: dict[Any, Node] = {}
    first = next(node for node in graph.nodes if node.op != "placeholder")

    def as_input(x: Any) -> Any:
        if not isinstance(x, Tensor | LayerName):
            return x
        if isinstance(x, FakeTensor):
            raise Declined("it computes a tensor in a way that a trace cannot follow")
        if (key := id(x) if isinstance(x, Tensor) else x.value) not in lifted:
            with graph.inserting_before(first):
                lifted[key] = graph.placeholder(f"own_{len(own)}")
            lifted[key].meta["val"] = mode.from_tensor(x) if isinstance(x, Tensor) else x
            own.append(x)
        return lifted[key]

    attributes = graph.find_nodes(op="get_attr")
    for node in list(graph.nodes):
        if node.target is aten.lift_fresh_copy.default:
            raise Declined("it makes a tensor from Python's values at each step")
        if node.op == "get_attr":
            node.replace_all_uses_with(
                as_input(torch.fx.graph_module._get_attr(module, node.target))
            )
        elif node.op == "call_function":
            node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), as_input)
    for node in attributes:
        graph.erase_node(node)
    return own
