"""The compiled step, bound to its inputs so that it can be repeated without Dynamo.

Dynamo's guards run once a call, in `bind`. What Dynamo then calls does not run the graph: it hands
over Inductor's code and its inputs. So the CPU repeats exactly what a GPU replays, and a step that
would also need Python to run is refused on both.
"""

import threading
import types
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._subclasses.fake_tensor import get_plain_tensors
from torch.fx import GraphModule

from fusion_passes.generate import cuda
from fusion_passes.generate.chooser import Form
from fusion_passes.generate.refusal import Declined, first_line, require
from fusion_passes.generate.step import State, step

_PUT_BACK = ("G['__import_transformers_dot_utils", "G['__import_kernels_dot_")
"""Dynamo's names for the globals that these libraries set around a forward pass, and put back."""
_EVERY_GUARD = {
    "use_recursive_dict_tags_for_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
}
"""Dynamo's shortcuts miss a weight whose `data` has another dtype or layout, as after `to()`."""
_binding = threading.local()
"""Dynamo keeps a backend alive, so the backend holds no tensor and reaches `bind` through this."""


class Program:
    def __init__(self, backend: Any, form: Form, note: Callable[[str], None]) -> None:
        self._form, self._note, self._can_capture = form, note, True
        # Dynamo limits the graphs of one code object, so each program has its own.
        own = types.FunctionType(step.__code__.replace(), step.__globals__)
        self._traced = torch.compile(
            own, backend=partial(_compile, backend), fullgraph=True, dynamic=False
        )
        self.unbind()

    def unbind(self) -> None:
        self._key: Any = None
        self._work: Callable[[], object] | None = None
        self._replay: Callable[[], object] | None = None

    def drop_inputs(self) -> None:
        """Let the model free its weights. `bind` tells whether the graph's addresses still hold."""
        self._work = None

    def bind(self, model: Any, state: State, on_traced: Callable[[], None] = lambda: None) -> None:
        """Compile if the guards say so. A captured graph is kept if no input has moved."""
        vars(_binding).update(state=state, on_traced=on_traced, call=None)
        try:
            with torch._dynamo.config.patch(_EVERY_GUARD):
                self._traced(model, state, self._form)
            require(_binding.call, "torch.compile is switched off")
            code, inputs = _binding.call
        finally:
            vars(_binding).clear()
        self._device = state.tokens.device
        if (key := (code, [self._place(each) for each in inputs])) != self._key:
            self._replay, self._key = None, key
        self._work = partial(code, *inputs)

    def run(self) -> None:
        """Queue one step. The first after a new binding also loads and tunes the kernels."""
        if self._replay is not None:
            self._replay()
            return
        assert self._work is not None
        self._work()
        if not self._can_capture:
            return
        try:
            self._replay = cuda.capture(self._work, self._device)
        except RuntimeError as error:
            self._can_capture = False
            # The end of a rejected capture says only that there was an earlier error.
            cause = error.__context__ if isinstance(error.__context__, RuntimeError) else error
            self._note(f"the step runs without a CUDA graph: {first_line(cause)}")

    def _place(self, given: Any) -> Any:
        if not isinstance(given, Tensor):
            return given
        parts = [x for x in get_plain_tensors(given, out=[]) if isinstance(x, Tensor)]
        if any(x.device != self._device for x in parts):
            raise Declined("the step reads a tensor on another device")
        return [(x.data_ptr(), x.shape, x.stride()) for x in parts]


def _check_effects(module: GraphModule, inputs: Sequence[Any]) -> None:
    """A replay repeats only writes to tensors, and the loop looks after only its own."""
    ours = set(map(id, _binding.state.tensors()))
    traced = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
    others = [x for x, given in zip(traced, inputs, strict=True) if id(given) not in ours]
    suspects = [x for x in others if isinstance(x, Tensor) and not x.is_inference() and x._version]
    if suspects:  # A weight that shares its storage starts at version 1, so trace once more.
        versions = [x._version for x in suspects]
        with suspects[0].fake_mode:  # type: ignore[attr-defined]
            module(*traced)
        is_same = versions == [x._version for x in suspects]
        require(is_same, "the model keeps state outside its cache")
    for changed in InstructionTranslator.current_tx().output.side_effects._get_modified_vars():
        if isinstance(changed.mutation_type, AttributeMutationExisting | ValueMutationExisting):
            name = changed.source.name if changed.source else "an object"
            require(name.startswith(_PUT_BACK), f"a step changes Python state, in {name}")
    require(not module.graph.output_node().all_input_nodes, "the model keeps a step's results")


def _compile(backend: Any, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    _check_effects(module, inputs)
    _binding.on_traced()
    code = backend(module, inputs, options={"triton.cudagraphs": False})

    def hand_over(*inputs: Any) -> tuple[()]:
        _binding.call = code, inputs
        return ()

    return hand_over
