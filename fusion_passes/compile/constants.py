"""Turning a model's constants back into constants under `dynamic=True`.

Dynamo then treats every Python float as an input, so that a norm's epsilon reaches Inductor as a
0-d tensor. Only the floats that our kernels take as constants are fixed, each behind a guard: a
temperature that changes from call to call still causes no recompilation.
"""

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_float, has_free_unbacked_symbols

_DIRECT = {"rms_norm", "clamp", "clamp_max", "clamp_min", "clip"}
_THROUGH = {
    "add": {"rsqrt", "sqrt", "pow"},
    "mul": {"sigmoid"},
    "neg": _DIRECT,
}
_ON_SCORES = {"mul", "truediv", "tanh", "add", "sub", "masked_fill", "where", "cat", "getitem"}
_ON_SCORES |= {"to", "float", "type", "type_as", "view", "dropout"}
_ON_PEAKS = {"truediv", "mul", "clamp", "clamp_min", "to", "float", "unsqueeze", "getitem"}


def specialise_constants(module: GraphModule, attention: bool) -> None:
    tests = [_takes_a_constant, _divides_a_peak]
    # Without `dynamic=True` a float is an input only once it has changed, and will change again.
    if attention and not torch._dynamo.config.assume_static_by_default:
        tests.append(_scales_attention)
    for node in list(module.graph.nodes):
        number = node.meta.get("example_value")
        if not isinstance(number, torch.SymFloat) or has_free_unbacked_symbols(number):
            continue
        if _name(node) == "item" and any(test(user) for test in tests for user in node.users):
            constant = guard_float(number)
            for user in list(node.users):
                user.args, user.kwargs = torch.fx.map_arg(
                    (user.args, user.kwargs),
                    lambda each, old=node, new=constant: new if each is old else each,  # type: ignore[misc]
                )
            module.graph.erase_node(node)
    module.recompile()


def _name(node: Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _takes_a_constant(user: Node) -> bool:
    followers = _THROUGH.get(_name(user), ())
    return _name(user) in _DIRECT or any(_name(after) in followers for after in user.users)


def _divides_a_peak(user: Node, depth: int = 6) -> bool:
    """Whether it acts on the largest magnitudes of a tensor, as a quantiser's 448 does."""
    if _name(user) in ("amax", "max"):
        return any(_name(source) == "abs" for source in user.all_input_nodes)
    is_on_the_way = depth > 0 and _name(user) in _ON_PEAKS
    return is_on_the_way and any(_divides_a_peak(each, depth - 1) for each in user.all_input_nodes)


def _scales_attention(user: Node) -> bool:
    """Whether a softmax follows, and then a product with batched values rather than a weight."""
    softmaxes = _reached(user, {"softmax"}) if _name(user) in ("mul", "truediv") else []
    products = [node for each in softmaxes for node in _reached(each, {"matmul", "bmm"})]
    operands = ([x.meta.get("example_value") for x in node.all_input_nodes] for node in products)
    return any(all(getattr(x, "ndim", 0) > 2 for x in each) for each in operands)


def _reached(start: Node, names: set[str], depth: int = 8) -> list[Node]:
    """The calls in `names` that `start` leads to through steps such as attention's scores take."""
    found, front = [], {start}
    for _ in range(depth):
        after = {user for node in front for user in node.users}
        found += [node for node in after if _name(node) in names]
        front = {node for node in after if _name(node) in _ON_SCORES}
    return found
