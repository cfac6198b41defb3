"""Aliasing, mutation, early reads and index errors. Inductor generates the code for most."""

import ast
import copy
import math
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import fusion_passes
from fusion_kernels.cards.card import HOPPER
from fusion_passes.testing import RecordingBackend, assert_counts
from tests.harness import DEVICE, check, indices, parameter, randn
from tests.patterns.mutations import flip_, negate_
from tests.patterns.random_programs import check_program
from tests.patterns.spellings import norm, rope

ops = torch.ops.fusion


def generated(function, *inputs):
    """Checks `function`. Returns the backend, and the calls in Inductor's code."""
    backend = fusion_passes.backend(force=True, strict=True)
    _, codes = run_and_get_code(check, function, *inputs, backend=backend)
    return backend, re.split(r"def get_args|def benchmark_", codes[0].split("def call(")[1])[0]


class Scorer(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        keys = randn(8, 16)
        if kind == "buffer":
            self.register_buffer("keys", keys)
        else:
            self.keys = torch.nn.Parameter(keys) if "parameter" in kind else keys
        if kind == "static":
            torch._dynamo.mark_static_address(keys)
        self.kind = kind

    def forward(self, x):
        if self.kind == "written parameter":
            self.keys.mul_(1)
        return x @ self.keys[:6].T


@pytest.mark.parametrize("kind", ["parameter", "written parameter", "buffer", "static", "plain"])
def test_only_a_parameter_is_read_before_the_wait(kind):
    backend = RecordingBackend()
    torch.compile(Scorer(kind), backend=backend)(randn(1, 16))
    (call,) = backend.calls(ops.fused_linear.default)
    assert call.kwargs.get("constant_weights", False) == (kind == "parameter")


@pytest.mark.slow
def test_code_for_a_parameter_is_not_reused_from_the_cache_for_another_tensor():
    calls, weight = [], randn(8, 16)
    names = [each.name for each in torch.ops.fusion.fused_linear.default._schema.arguments]
    for each in (torch.nn.Parameter(weight, requires_grad=False), weight):
        torch.compiler.reset()
        compiled = torch.compile(lambda x, w: x @ w.T, backend=fusion_passes.backend(force=True))
        _, (code,) = run_and_get_code(compiled, randn(1, 16), each)
        (template,) = re.findall(r"at_site\('\w+', \[.*?\], \(\), (.*)\)", code)
        calls.append(dict(zip(names, ast.literal_eval(template), strict=True)))
    assert [each["constant_weights"] for each in calls] == [True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["buffer", "plain"])
def test_a_weight_that_the_previous_graph_is_still_writing(kind):
    scorer, maker, query = Scorer(kind), randn(8 * 4096, 4096, scale=1 / 64), randn(1, 4096)
    embed = torch.compile(lambda x: F.linear(x, maker).view(8, 4096), backend="fusion_passes")
    score = torch.compile(scorer, backend="fusion_passes")
    for x in randn(50, 1, 4096):
        torch.cuda._sleep(4_000_000)
        scorer.keys = embed(x)
        raced = score(query)
        torch.cuda.synchronize()
        assert torch.equal(raced, score(query))


def projections(x, a, b, c, *angles):
    q, k, v = (F.linear(x, w) for w in (a, b, c))
    flip_(q.view(len(x), -1, 8), k[:, 2:])
    negate_(v)
    return q * 1.5, k * 1.5, v * 1.5


def computed_from_rotations(x, a, b, c, cos, sin):
    """Our rotation lays its results out otherwise than `cat` does, and a product follows that."""
    heads = (F.linear(x, w).view(len(x), -1, 8).transpose(0, 1).contiguous() for w in (a, b))
    q, k = (rope(each, cos, sin) * 2 for each in heads)
    flip_(q[1:], k[..., 2:])
    return q + 1, k + 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "tokens", "name"),
    [(projections, 1, "fused_linear"), (projections, 3, "fused_linear"),
     (computed_from_rotations, 3, "qk_norm_rope")],
)  # fmt: skip
def test_an_in_place_op_on_fused_results(function, tokens, name):
    inputs = randn(tokens, 16), randn(32, 16), *randn(2, 16, 16), *randn(2, tokens, 8)
    assert generated(function, *inputs)[0].report.counts[name] == 1


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_view_at_an_offset_is_written_to_in_a_result_that_was_copied(dynamic):
    def function(x, a, b):
        q, k = F.linear(x, a), F.linear(x, b)
        flip_(q, k[:, 8:])
        return q + k

    x, (a, b) = randn(3, 16), (parameter(randn(16, 16)) for _ in "ab")
    backend = fusion_passes.backend(force=True, strict=True)
    with torch._inductor.config.patch(enable_auto_functionalized_v2=False):
        check(function, x, a, b, backend=backend, dynamic=dynamic)
    assert_counts(backend, fused_linear=1)


def test_a_view_at_a_symbolic_offset_that_is_written_to():
    def function(x, y, gain):
        normed = norm(total := x + y, gain)
        flip_(total[-1:], normed)
        return total + normed

    with torch._inductor.config.patch(enable_auto_functionalized_v2=False):
        backend = check(function, randn(3, 8), randn(3, 8), randn(8), dynamic=True)
    assert not backend.report.counts and "at a symbolic offset" in str(backend.report)


def step(q, k, v, cos, sin, keys, values, at):
    keys[:, :, at], values[:, :, at] = rope(k, cos, sin), v
    return rope(q, cos, sin)


def step_inputs(batch=2, tokens=1):
    heads = [randn(batch, count, tokens, 16) for count in (4, 2, 2)]
    return *heads, *(randn(tokens, 16) for _ in "cs"), *(randn(batch, 2, 9, 16) for _ in "kv")


def latent_step(q, down, gain, cos, sin, latents, keys, at):
    latent, k = down.split(16, -1)
    latents[:, :, at] = norm(latent, gain)[None, None]
    keys[:, :, at] = rope(k[:, None], cos, sin).transpose(0, 1)[None]
    return torch.cat((q[..., :8], rope(q[..., 8:], cos, sin)), -1)


def latent_inputs():
    angles = (randn(2, 1, 16) for _ in "cs")
    return randn(2, 4, 24), randn(2, 32), randn(16), *angles, *(randn(1, 1, 9, 16) for _ in "kv")


STEPS = {
    "rope_kv_cache": (step, lambda: step_inputs(tokens=2)),
    "mla": (latent_step, latent_inputs),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_caches_in_one_tensor_are_written_in_place(name):
    function, (*inputs, cache, _) = STEPS[name][0], STEPS[name][1]()
    whole = randn(3, *cache.shape)
    expected = whole.clone()
    function(*inputs, *expected[1:], indices([3, 5]))
    backend = fusion_passes.backend(force=True, strict=True)
    compiled = torch.compile(function, backend=backend)
    _, (code,) = run_and_get_code(compiled, *inputs, *whole[1:], indices([3, 5]))
    torch.testing.assert_close(whole, expected, atol=0.05, rtol=0.02)
    assert "_cache.default.at_site(" in code
    sizes = re.findall(r"= empty_strided_\w+\(\(([\d, ]+)\)", code)
    assert all(math.prod(map(int, re.findall(r"\d+", size))) <= inputs[0].numel() for size in sizes)


def test_caches_in_one_tensor_of_a_symbolic_length():
    *inputs, _, _ = step_inputs()
    backend = RecordingBackend()
    compiled = torch.compile(step, backend=backend)
    for length in (9, 12):
        expected = (whole := randn(2, 2, 2, length, 16)).clone()
        for run, both in ((step, expected), (compiled, whole)):
            run(*inputs, *both, indices([3]))
        torch.testing.assert_close(whole, expected, atol=0.05, rtol=0.02)
    assert backend.report.counts["rope_kv_cache"] == len(backend.after) == 2


def test_caches_that_overlap_are_left_alone():
    *inputs, _, _ = step_inputs()
    whole, backend = randn(2, 2, 9, 32), RecordingBackend()
    expected = whole.clone()
    for run, both in ((step, expected), (torch.compile(step, backend=backend), whole)):
        run(*inputs, *both.split(16, -1), indices([3]))
    torch.testing.assert_close(whole, expected, atol=0.05, rtol=0.02)
    assert not backend.report.counts["rope_kv_cache"] and backend.reasons


@pytest.mark.skipif(DEVICE == "cuda", reason="an assertion on the device ends the process")
@pytest.mark.parametrize("name", STEPS)
def test_a_slot_out_of_range_fails_as_it_does_unfused(name):
    function, inputs, backend = STEPS[name][0], STEPS[name][1](), RecordingBackend()
    compiled = torch.compile(function, backend=backend)
    compiled(*inputs, indices([8, -9]))
    assert backend.report.counts[name] == 1 + (name == "mla")
    for run in (function, compiled):
        with pytest.raises(Exception, match="out of bounds"):
            run(*inputs, indices([8, 9]))


OUT_OF_RANGE = """
import sys, torch, fusion_passes
from tests.patterns.test_memory import *
def look_up(q, k, v, cos, sin, keys, values, at):
    return [rope(x, keys[0, 0][at], values[0, 0][at]) for x in (q, k)]
function, inputs = (look_up, STEPS["rope_kv_cache"][1]) if sys.argv[1] == "qk_norm_rope" else STEPS[sys.argv[1]]
backend, inputs, good, bad = fusion_passes.backend(force=True), inputs(), indices([8, -9]), indices([8, 9])
compiled = torch.compile(function, backend=backend)
compiled(*inputs, good)
torch.cuda.synchronize()
assert backend.report.counts[sys.argv[1]]
torch.cuda.set_sync_debug_mode("error")
torch.cuda._sleep(200_000_000)
compiled(*inputs, bad)
print("queued", flush=True)
torch.cuda.set_sync_debug_mode("default")
torch.cuda.synchronize()
"""  # noqa: E501


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*STEPS, "qk_norm_rope"])
def test_an_index_out_of_range_fails_on_the_device_without_a_wait(name, pytestconfig):
    command = [sys.executable, "-c", OUT_OF_RANGE, name]
    done = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert "queued" in done.stdout and "device-side assert" in done.stderr, done.stderr[-2000:]
    assert "a cache slot or a RoPE position" in done.stderr + done.stdout


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("at", [slice(3, 5), slice(-2, None), [0, 8]])
def test_each_spelling_of_the_slots(at, batch):
    at = indices(at) if isinstance(at, list) else at
    backend = check(lambda *inputs: step(*inputs, at), *step_inputs(batch, tokens=2))
    assert_counts(backend, qk_norm_rope=1, rope_kv_cache=1)


def test_a_latent_cache_written_by_slices():
    backend = check(lambda *inputs: latent_step(*inputs, slice(3, 5)), *latent_inputs())
    assert_counts(backend, mla=2)


def test_layers_share_the_start_of_a_slice_that_moves():
    def layers(start, first, second):
        return [step(*inputs, slice(start, start + 1)) for inputs in (first, second)]

    backend, ours = RecordingBackend(), (step_inputs(), step_inputs())
    theirs, compiled = copy.deepcopy(ours), torch.compile(layers, backend=backend)
    for start in (2, 3, 7):
        results = [(compiled(start, *ours), ours), (layers(start, *theirs), theirs)]
        torch.testing.assert_close(*results, atol=0.05, rtol=0.02)
    assert len(backend.after) == 2 and backend.report.counts["rope_kv_cache"] == 4
    assert len(backend.calls(torch.ops.aten.full.default)) == 1


def test_a_write_to_one_entry_is_reported():
    def function(q, k, v, cos, sin, keys, values):
        keys[:, :, 3], values[:, :, 3] = rope(k, cos, sin)[:, :, 0], v[:, :, 0]
        return rope(q, cos, sin)

    reason = "k is not written as cache[:, :, slots] = k"
    assert check(function, *step_inputs()).reasons == {("rope_kv_cache", reason)}


@pytest.mark.parametrize("ranks", [((1, 1, 16), (1, 16)), ((3, 16), (1, 3, 16))])
def test_a_residual_of_another_rank(ranks):
    def function(x, y, gain, up, down):
        return F.linear(F.linear(norm(x + y, gain), up), down) + x

    inputs = *(randn(*size) for size in ranks), randn(16), *randn(2, 16, 16, scale=0.25)
    backend = check(function, *inputs, passes=["all"])
    assert_counts(backend, add_rms_norm=1, fused_linear=2)
    assert not backend.calls(torch.ops.aten.add.Tensor)


def test_a_float32_norm_weight_is_read_without_its_cast():
    def function(x, gain, weight):
        return F.linear(norm(x, gain.to(x.dtype)), weight)

    backend = check(function, randn(1, 16), randn(16).float(), randn(8, 16), passes=["all"])
    assert backend.calls(ops.fused_linear.default)[0].kwargs["norm_weight"].op == "placeholder"


STORED = "would be stored for it, where Inductor keeps that inside a kernel"


@pytest.mark.parametrize("tokens", [1, 4096])
def test_a_large_operand_that_inductor_never_stores_is_not_worth_it(tokens):
    def function(q, k, cos, sin):
        return [rope(x.clamp(-8, 8), cos, sin) for x in (q, k)]

    inputs = randn(tokens, 4, 64), randn(tokens, 2, 64), *randn(2, tokens, 1, 64)
    report = fusion_passes.explain(function, *inputs)
    assert (STORED in str(report)) == (not report.counts) == (tokens > 1)


def test_angles_that_all_heads_share_are_worth_storing():
    def function(q, k, angles):
        return [rope(x, angles.cos(), angles.sin()) for x in (q, k)]

    inputs = randn(8193, 4, 64), randn(8193, 1, 64), randn(8193, 1, 64)
    assert fusion_passes.explain(function, *inputs).counts == {"qk_norm_rope": 1}


def test_a_weight_that_is_converted_inside_a_reduction_stays_there():
    def function(x, weight):
        return (x.unsqueeze(2) * weight.to(x.dtype).t().unsqueeze(0)).sum(1)

    backend = RecordingBackend(force=False, card=HOPPER)
    check(function, randn(1, 1024), randn(1024, 1024).float(), backend=backend)
    assert not backend.report.counts and STORED in str(backend.report)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 3, 6] if torch.__version__ < "2.12" else [4, 7, 8])
def test_random_programs(seed):
    assert check_program(seed)
