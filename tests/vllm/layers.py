"""`python -m tests.vllm.layers`: trace, rewrite and check decoder layers, with no engine.

A patch tells the layers when a CUDA graph would be captured.
"""

import contextlib
import copy
import inspect
import sys
from types import SimpleNamespace as Space
from unittest import mock

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn
from vllm import forward_context
from vllm.config import CUDAGraphMode
from vllm.utils import multi_stream_utils as streams
from vllm.utils.torch_utils import LayerNameType, _encode_layer_name, direct_register_custom_op

from examples.relu_squared import ReluSquared
from fusion_kernels.cards.card import HOPPER
from fusion_passes.testing.accuracy import assert_accurate
from fusion_passes.vllm import VllmPass
from fusion_passes.vllm.layers import engines, twins
from fusion_passes.vllm.layers.captured import CapturedLayers
from tests.harness import DEVICE

WIDTH, DTYPE = 32, torch.float32


def mix(x: torch.Tensor, out: torch.Tensor, layer_name: LayerNameType) -> None:
    """Like attention, it finds its state by a name."""
    name = getattr(layer_name, "value", layer_name)
    state = forward_context.get_forward_context().no_compile_layers[name].kv_cache
    out.copy_(x + state)
    state += 1


direct_register_custom_op("test_mix", mix, ["out"], lambda x, out, layer_name: None)


def add_norm(x, residual, weight, eps):
    """Stands for a library's kernel: it works in place, and a trace cannot look into it."""
    assert x.data_ptr()
    residual += x
    x.copy_(F.rms_norm(residual, (WIDTH,), weight, eps))


library = sys.modules["vllm.test_library"] = type(sys)("vllm.test_library")
library.norm = lambda input, residual, weight, eps, enable_pdl=None: add_norm(
    input, residual, weight, eps
)
twins.TWINS["vllm.test_library:norm"] = twins.TWINS["flashinfer.norm:fused_add_rmsnorm"]


@triton.jit
def scale_rows(x, stride, factor, BLOCK: tl.constexpr):
    row = x + tl.program_id(0) * stride + tl.arange(0, BLOCK)
    tl.store(row, tl.load(row) * factor)


class Layer(nn.Module):
    def __init__(self, name, extra):
        super().__init__()
        self.name, self.extra, self.eps = name, extra, 1e-5
        self.gain = nn.Parameter(1 + 0.3 * torch.randn(WIDTH))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH, False), nn.Linear(WIDTH, WIDTH, False)
        self.register_buffer("kv_cache", torch.randn(WIDTH))

    def forward(self, positions, x, residual):
        library.norm(x, residual, self.gain.data, self.eps)
        wide, _ = streams.maybe_execute_in_parallel(lambda: self.up(x), lambda: None, None, None)
        self.extra(self, wide)
        return self.down(self.attend(wide[:, WIDTH:])), residual

    def attend(self, x):
        out = x.new_empty(x.shape)
        torch.ops.vllm.test_mix(x, out, _encode_layer_name(self.name))
        return out


def nothing(layer, wide):
    pass


class Model:
    def __init__(self, extras, passes=("all",), sizes=(4,), kind=Layer):
        torch.manual_seed(0)
        layers = nn.ModuleList(kind(f"layer {i}", each) for i, each in enumerate(extras))
        self.layers, self.stock = layers.to(DEVICE), copy.deepcopy(layers.to(DEVICE))
        compilation = Space(
            static_forward_context={each.name: each for each in layers},
            cudagraph_mode=CUDAGraphMode.FULL_DECODE_ONLY,
            cudagraph_capture_sizes=sizes,
            inductor_compile_config={},
        )
        ours = VllmPass(passes, force=True)
        limits = Space(max_model_len=64, get_vocab_size=lambda: 256)
        config = Space(compilation_config=compilation, model_config=limits)
        self.captured = CapturedLayers(layers, config, ours)

    def step(self, layers, tokens, captures=False, mode=CUDAGraphMode.NONE, dtype=DTYPE):
        generator = torch.Generator().manual_seed(tokens)
        x, residual = (torch.randn(tokens, WIDTH, generator=generator) for _ in range(2))
        x, residual = x.to(DEVICE, dtype), residual.to(DEVICE, dtype)
        step = Space(no_compile_layers={x.name: x for x in layers}, cudagraph_runtime_mode=mode)
        step.attn_metadata, step.slot_mapping = 3, {"layer 0": torch.arange(tokens, device=DEVICE)}
        with (
            mock.patch.object(forward_context, "_forward_context", step),
            mock.patch.object(torch.cuda, "is_current_stream_capturing", lambda: captures),
            torch.inference_mode(),
        ):
            for layer in layers:
                x, residual = layer(torch.arange(tokens, device=DEVICE), x, residual=residual)
        return torch.cat((x, residual))

    def warm_up(self, tokens):
        """It must give vLLM's own result, and leave the state that vLLM's own run leaves."""
        assert torch.equal(self.step(self.layers, tokens), self.step(self.stock, tokens))
        assert all(map(torch.equal, self.layers.buffers(), self.stock.buffers()))
        assert all(map(torch.equal, self.layers.parameters(), self.stock.parameters()))

    def capture(self, tokens, **options):
        """Returns whether the layers' own Python was left out."""
        exact = self.step(copy.deepcopy(self.stock).double(), tokens, True, dtype=torch.float64)
        with mock.patch.object(library, "norm", wraps=library.norm) as norm:
            found = self.step(self.layers, tokens, captures=True, **options)
        assert_accurate(found, self.step(self.stock, tokens, True), exact)
        assert all(map(torch.equal, self.layers.buffers(), self.stock.buffers()))
        return not norm.called

    def kinds(self):
        return len(self.captured.kinds.known)

    def summary(self):
        report = self.captured.finish()
        assert not any("forward" in vars(layer) for layer in self.layers)
        return str(report)


def layers_of_a_kind_share_a_graph():
    model = Model([nothing] * 3, sizes=(1, 2, 4, 8))
    for tokens in (4, 2, 1):
        model.warm_up(tokens)
        assert model.capture(tokens)
    assert model.kinds() == 2  # A single token has its own.
    for layers in (model.layers, model.stock):  # As a reload or a wake-up does.
        layers[1].up.weight.data.mul_(-2)
    assert model.capture(4)
    assert not model.capture(4, mode=CUDAGraphMode.PIECEWISE) and not model.capture(5)
    assert not model.capture(8)
    assert model.summary() == (
        "fused: add_rms_norm x3, fused_linear x6\n"
        "skipped layer x3: at 8 tokens, vLLM captured it without a warm-up, in which it would be "
        "checked"
    )


def a_constant_makes_another_kind():
    model = Model([nothing] * 3)
    for layers in (model.layers, model.stock):
        layers[1].eps = 0.5
    model.warm_up(4)
    assert model.capture(4) and model.kinds() == 2


def a_warm_start_runs_no_rule():
    torch._dynamo.reset()
    model = Model([nothing])
    with mock.patch.object(VllmPass, "rewrite", side_effect=AssertionError):
        model.warm_up(4)
    assert model.capture(4) and model.summary() == "fused: add_rms_norm x1, fused_linear x2"


def a_rule_of_ones_own():
    model = Model([lambda layer, wide: wide.copy_(wide.relu().square())], ["all", ReluSquared()])
    model.warm_up(4)
    assert (
        model.capture(4)
        and model.summary() == "fused: add_rms_norm x1, fused_linear x2, relu_squared x1"
    )


def engines_that_are_declined():
    def reason(force, world_size=1, lora_config=None, speculative_config=None):
        parallel = Space(world_size=world_size, data_parallel_size=1)
        config = Space(parallel_config=parallel, lora_config=lora_config)
        config.speculative_config = speculative_config
        with mock.patch.object(engines, "card_of", lambda device: HOPPER):
            return engines.why_not(config, DEVICE, force)

    assert reason(force=False) is None
    assert reason(True, world_size=2).endswith("on more than one GPU")
    assert reason(True, lora_config=Space()).endswith("with LoRA")
    assert reason(True, speculative_config=Space()).endswith("with speculative decoding")


def an_unknown_kernel_stays_and_branches_hold():
    def launch(layer, wide):
        factor = 3.0 if wide.shape[0] > 2 else -1.0
        scale_rows[lambda _: (wide.shape[0],)](wide[:, WIDTH:], wide.stride(0), factor, BLOCK=WIDTH)

    model = Model([launch] * 2, ["all", "-fused_linear"], sizes=(2, 3, 4))
    for tokens in (4, 3, 2):
        model.warm_up(tokens)
        assert model.capture(tokens)
    assert model.kinds() == 2
    for layers in (model.layers, model.stock):
        layers[0].eps = 0.5
    assert not model.capture(4)
    assert model.summary() == (
        "fused: add_rms_norm x2\n"
        "skipped layer x1: at 4 tokens, its attributes changed after it was traced"
    )


def what_cannot_be_traced_runs_as_it_was():
    def reads_the_step(layer, wide):
        with contextlib.suppress(Exception):
            wide *= forward_context.get_forward_context().attn_metadata

    def reads_a_value(layer, wide):
        wide *= wide.max().item()

    def asks_for_an_address(layer, wide):
        wide.data_ptr()

    def counts(layer, wide):
        layer.calls = getattr(layer, "calls", 0) + 1

    shared = {}

    def hands_on(layer, wide):
        shared["row"] = wide[0].clone()

    def takes_over(layer, wide):
        wide += shared["row"]

    def line(function, offset):
        return f"[layers.py:{inspect.getsourcelines(function)[1] + offset}]"

    model = Model(
        [reads_the_step, reads_a_value, asks_for_an_address, counts, hands_on, takes_over]
    )
    model.step(model.layers, 4), model.step(model.stock, 4)
    assert not model.capture(4) and model.layers[3].calls == 2
    fused, step, value, address, counter, giver, taker = model.summary().splitlines()
    assert fused == "fused: nothing"
    assert step == f"skipped layer x1: it reads the step's attn_metadata {line(reads_the_step, 2)}"
    assert "tracing it raised" in value and value.endswith(line(reads_a_value, 1))
    assert "tracing it raised" in address and address.endswith(line(asks_for_an_address, 1))
    assert counter == "skipped layer x1: it sets calls as it runs"
    assert "it keeps a tensor for later" in giver and "neither an argument nor an attr" in taker


def the_check_fails_closed():
    """The wrong norm shows only in what the stateful op is given."""
    wrong = {"vllm.test_library:norm": twins.TWINS["flashinfer.norm:gemma_fused_add_rmsnorm"]}
    model = Model([nothing] * 2)
    with mock.patch.dict(twins.TWINS, wrong):
        model.warm_up(4)
    assert not model.capture(4)
    assert model.summary().startswith("fused: nothing\nskipped layer x2: on random inputs")

    model = Model([lambda layer, wide: scale_rows[(1,)](layer.kv_cache, 0, 2.0, BLOCK=WIDTH)])
    model.warm_up(4)
    assert not model.capture(4)
    assert "skipped layer x1: it writes to a buffer of its own" in model.summary()


if __name__ == "__main__":
    layers_of_a_kind_share_a_graph()
    a_constant_makes_another_kind()
    a_warm_start_runs_no_rule()
    a_rule_of_ones_own()
    engines_that_are_declined()
    an_unknown_kernel_stays_and_branches_hold()
    what_cannot_be_traced_runs_as_it_was()
    the_check_fails_closed()
    print("all agree")
