"""`python -m tests.vllm.layer_faults`: layers that a trace or its check could get wrong quietly."""

from unittest import mock

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import LayerNameType, _encode_layer_name, direct_register_custom_op

from examples.relu_squared import ReluSquared
from fusion_passes.vllm import VllmPass
from fusion_passes.vllm.layers import kinds, twins
from tests.vllm.layers import WIDTH, Layer, Model, mix, nothing, scale_rows

PENDING = {"scale": False}
WRONG_NORM = {"vllm.test_library:norm": twins.TWINS["flashinfer.norm:gemma_fused_add_rmsnorm"]}


def mix_in_place(x: torch.Tensor, prefix: LayerNameType) -> None:
    mix(x, x, prefix)


def mixed(x: torch.Tensor, prefix: LayerNameType) -> torch.Tensor:
    mix(x, out := x.new_zeros(x.shape), prefix)
    return out


direct_register_custom_op("test_mix_in_place", mix_in_place, ["x"], lambda x, prefix: None)
direct_register_custom_op("test_mixed", mixed, [], lambda x, prefix: x.new_empty(x.shape))


class InPlace(Layer):
    """It declares its input as written, as vLLM's gated delta rule does."""

    def attend(self, x):
        torch.ops.vllm.test_mix_in_place(x, _encode_layer_name(self.name))
        return x


class Returning(Layer):
    def attend(self, x):
        return torch.ops.vllm.test_mixed(x, _encode_layer_name(self.name))


class Marked(Layer):
    """Its attention is a method that reads the step."""

    def attend(self, x):
        self.mix(x, out := x.new_empty(x.shape))
        return out

    @eager_break_during_capture
    def mix(self, x, out) -> None:
        out.copy_(x * get_forward_context().attn_metadata + self.kv_cache)
        self.kv_cache.add_(1)


def left(model, reason):
    model.warm_up(4)
    assert not model.capture(4)
    assert reason in (summary := model.summary()), summary


def each_form_of_attention_is_checked_and_not_run():
    for kind in (InPlace, Returning, Marked):
        model = Model([nothing] * 2, kind=kind)
        model.warm_up(4)
        assert model.capture(4) and model.kinds() == 1, model.summary()
        with mock.patch.dict(twins.TWINS, WRONG_NORM):
            left(Model([nothing], kind=kind), "on random inputs")


def a_check_that_could_show_nothing_does_not_pass():
    model = Model([nothing])
    for layers in (model.layers, model.stock):  # As before the real weights are loaded.
        layers[0].down.weight.data.zero_()
    left(model, "it cannot be checked")


def the_check_has_slots_that_write_nothing():
    """Otherwise the kernel of a fused cache write would first be compiled in the capture."""
    slots, run = [], kinds.Member.run

    def noting(*args):
        slots.append(get_forward_context().slot_mapping["layer 0"].tolist())
        return run(*args)

    with mock.patch.object(kinds.Member, "run", noting):
        Model([nothing]).warm_up(4)
    assert slots == [[-1] * 4]


def a_shortcut_of_eager_steps_is_not_captured():
    def scales(layer, wide):
        if torch.cuda.is_current_stream_capturing():
            scale_rows[(wide.shape[0],)](wide[:, WIDTH:], wide.stride(0), 2.0, BLOCK=WIDTH)

    left(Model([scales]), "on random inputs")


def a_global_is_not_left_unset():
    class Here(Layer):
        """It makes this file one of the model's."""

    def gives(layer, wide):
        PENDING["scale"] = True

    def takes(layer, wide):
        wide *= 1 + PENDING["scale"]
        PENDING["scale"] = False

    left(Model([gives, takes], kind=Here), "layer x2: it sets scale as it runs")


def a_wait_is_not_dropped():
    class Event(torch.Event):
        def wait(self):
            pass

    model = Model([lambda layer, wide: layer.events[0].wait()])
    for layers in (model.layers, model.stock):
        layers[0].events = [Event(device="cpu")]
    model.warm_up(4)
    model.step(model.layers, 4, captures=True)
    assert "it orders work between streams" in model.summary()


def a_trace_that_stops_leaves_no_fake_tensor():
    shared = {}

    def gives(layer, wide):
        shared["row"] = wide[0].clone()
        wide.data_ptr()

    model = Model([gives, lambda layer, wide: wide.add_(shared["row"])])
    model.step(model.layers, 4)
    assert type(shared["row"]) is torch.Tensor


def state_in_a_parameter_is_kept():
    left(
        Model([lambda layer, wide: scale_rows[(1,)](layer.gain, 0, 2.0, BLOCK=WIDTH)]),
        "it writes to a buffer of its own",
    )


def state_that_only_a_library_sees_is_not_frozen():
    def counts(layer, wide):
        with torch.utils._python_dispatch._disable_current_modes():
            layer.count.add_(1)

    model = Model([counts])
    for layers in (model.layers, model.stock):
        layers[0].register_buffer("count", torch.zeros(1, device=layers[0].gain.device))
    left(model, "in a way that a trace cannot follow")


def an_argument_in_a_buffer_is_noticed():
    class Reusing(Layer):
        def __init__(self, *args):
            super().__init__(*args)
            self.register_buffer("sums", torch.ones(4, WIDTH))

        def __call__(self, positions, x, residual):
            return super().__call__(positions, x, self.sums.copy_(residual))

    left(Model([lambda layer, wide: wide[:, WIDTH:].add_(layer.sums[:1])], kind=Reusing), "shares")


def views_stay_views_across_an_opaque_call():
    class Split(Layer):
        def attend(self, x):
            squared = x.relu().square()
            scale_rows[(x.shape[0],)](squared[:, 8:], WIDTH, 2.0, BLOCK=8)
            scale_rows[(x.shape[0],)](squared.view(-1, 2, 16)[:, 0], WIDTH, 3.0, BLOCK=16)
            return super().attend(squared)

    model = Model([nothing], ["all", ReluSquared()], kind=Split)
    model.warm_up(4)
    assert model.capture(4), model.summary()


def a_warm_start_keeps_the_guards():
    def for_many_tokens(graph):
        """A user's pass whose result is right only where its guard holds."""
        values = (node.meta["val"] for node in graph.find_nodes(op="placeholder"))
        assert next(x for x in values if x.dim() == 2).shape[0] > 3

    for _ in ("cold", "warm"):
        torch._dynamo.reset()
        model = Model([nothing])
        model.captured.kinds.ours = VllmPass(force=True, after=for_many_tokens)
        model.warm_up(4)
        (kind,) = model.captured.kinds.known
        assert model.capture(4) and kind.trace.holds_for(8) and not kind.trace.holds_for(2)


def a_layer_may_be_called_by_another_method():
    class Parts(Layer):
        def __call__(self, *args, **kwargs):
            return self.forward_rest(*args, **kwargs)

        def forward_rest(self, *args, **kwargs):
            return self.forward(*args, **kwargs)

    class Apart(Parts):
        forward_rest = Layer.forward

    for kind in (Parts, Apart):
        model = Model([nothing], kind=kind)
        model.warm_up(4)
        assert model.capture(4) and model.summary() == "fused: add_rms_norm x1, fused_linear x2"


if __name__ == "__main__":
    each_form_of_attention_is_checked_and_not_run()
    a_check_that_could_show_nothing_does_not_pass()
    the_check_has_slots_that_write_nothing()
    a_shortcut_of_eager_steps_is_not_captured()
    a_global_is_not_left_unset()
    a_wait_is_not_dropped()
    a_trace_that_stops_leaves_no_fake_tensor()
    state_in_a_parameter_is_kept()
    state_that_only_a_library_sees_is_not_frozen()
    an_argument_in_a_buffer_is_noticed()
    views_stay_views_across_an_opaque_call()
    a_warm_start_keeps_the_guards()
    a_layer_may_be_called_by_another_method()
    print("all agree")
