"""Start-up compiles every kernel that a batch of any size can need."""

import functools
from types import SimpleNamespace as Space

import pytest
import torch
from vllm.config import CUDAGraphMode

from fusion_kernels.cards.problem import DECODE_TOKENS
from fusion_kernels.gate.copy_rows import CopyRows
from fusion_kernels.gate.gated_activation import GatedActivation
from fusion_kernels.linear.fused_linear import FusedLinear
from fusion_kernels.linear.quant_matmul import QuantMatmul
from fusion_kernels.linear_attention.gated_norm import GatedRmsNorm
from fusion_kernels.linear_attention.lightning import LightningAttention
from fusion_kernels.linear_attention.recurrence import GatedRecurrence
from fusion_kernels.linear_attention.short_conv import ShortConv
from fusion_kernels.mla.rope import MlaRope
from fusion_kernels.moe.experts import MoeExperts
from fusion_kernels.moe.route import MoeRoute
from fusion_kernels.moe.router_linear import RouterLinear
from fusion_kernels.norm.add_rms_norm import AddRmsNorm
from fusion_kernels.quant.ops import ActivationQuant, NormQuant
from fusion_kernels.rope.rope_kv_cache import RopeKVCache
from fusion_kernels.runtime import op
from fusion_passes.vllm.hooks.warm_up import WarmUp
from tests.kernels.variants import empty, variants

MOST, REQUESTS = 8192, 1024
USUAL = [1, 2, 4, *range(8, 256, 8), *range(256, 513, 16)]
PIECES = CUDAGraphMode.FULL_AND_PIECEWISE


def steps(mode, captured, ends=(DECODE_TOKENS, MOST), fail=False, layer=None, drafts=0, **model):
    """The tokens of each step, and `None` where the takeovers go in."""
    ranges = [Space(start=a + 1, end=b) for a, b in zip((0, *ends), ends, strict=False)]
    model = {"is_hybrid": False, "is_attention_free": False, "use_mla": False, **model}
    config = Space(
        compilation_config=Space(
            cudagraph_mode=mode,
            cudagraph_capture_sizes=captured,
            get_compile_ranges=lambda: ranges,
            static_forward_context={"layer": layer},
        ),
        scheduler_config=Space(max_num_seqs=REQUESTS, max_num_batched_tokens=MOST),
        model_config=Space(max_model_len=4096, **model),
        num_speculative_tokens=drafts,
    )
    found = []

    def run(tokens, cudagraph_runtime_mode, **options):
        kinds = {
            "mixed": "create_mixed_batch" in options,
            "drafts": "is_graph_capturing" in options,
        }
        kinds["no drafts"] = runner.speculative_config is None
        found.append(next((f"{tokens} {kind}" for kind in kinds if kinds[kind]), tokens))
        assert not fail and cudagraph_runtime_mode is CUDAGraphMode.NONE

    runner = Space(_dummy_run=run, speculative_config=Space())
    with WarmUp(runner, config).around_takeovers():
        found.append(None)
    op.expect_tokens(())
    assert runner.speculative_config
    return found


def decode_calls(x):
    """Those that the passes make only for few tokens."""
    norm = {"x_residual": x, "norm": True, "norm_weight": empty(4096), "activation": "silu"}
    yield FusedLinear.bind(x, [empty(24576, 4096)], [], **norm)
    weights, scales = [empty(24576, 4096, dtype=op.FP8)], [empty(192, 32, dtype=torch.float32)]
    yield QuantMatmul.bind(x, weights, scales, [], quantize=True, group=128, **norm)
    words = [empty(4096, 512, dtype=torch.int32)], [empty(32, 4096).t()], []
    yield QuantMatmul.bind(x, *words, weight_type="uint4", packing="machete")
    yield RouterLinear.bind(x, empty(160, 4096))
    ids, shares = empty(len(x), 6, dtype=torch.int32), empty(len(x), 6)
    yield MoeExperts.bind(x, ids, shares, empty(160, 1536, 4096), empty(160, 4096, 768))


def calls(tokens):
    x, vector, positions = empty(tokens, 4096), empty(4096), empty(tokens, dtype=torch.int64)
    q, k, v = empty(tokens, 48, 128).split((32, 8, 8), 1)
    table, cache = empty(4096, 64), empty(99, 8, 16, 128)
    yield from decode_calls(x) if tokens <= DECODE_TOKENS else ()
    yield AddRmsNorm.bind(x, x, vector)
    yield GatedActivation.bind(empty(tokens, 24576))
    yield CopyRows.bind(q)
    yield GatedRmsNorm.bind(q, q, empty(128))
    yield NormQuant.bind(x, x, vector)
    yield ActivationQuant.bind(x, group=128, column_major=True)
    yield RopeKVCache.bind(q, k, v, table, table, cache, cache, positions, positions, paged=True)
    latents = empty(tokens, 576).split((512, 64), 1)
    yield MlaRope.bind(empty(tokens, 16, 192), *latents, table, table, positions)
    yield MoeRoute.bind(empty(tokens, 128), 8)


def mixer_calls(requests):
    q, gates = empty(requests, 16, 128), empty(requests, 16)
    slots, state = empty(requests, dtype=torch.int32), empty(9, 16, 128, 128, dtype=torch.float32)
    yield GatedRecurrence.bind(q, q, q, gates, state, beta=gates, transposed=True, slots=slots)
    yield ShortConv.bind(q.flatten(1), empty(2048, 4), empty(9, 3, 2048).mT, slots=slots)
    yield LightningAttention.bind(q, q, q, empty(16), state, slots)


@functools.cache
def kernels_at(calls, tokens):
    return set().union(*map(variants, calls(tokens)))


def kernels(calls, counts):
    return set().union(*(kernels_at(calls, n) for n in counts if n))


@pytest.mark.oldest
@pytest.mark.parametrize("ends", [(DECODE_TOKENS, MOST), (DECODE_TOKENS, 200, 1000, MOST)])
@pytest.mark.parametrize(
    ("mode", "captured"),
    [(PIECES, USUAL), (PIECES, [1, 8]), (PIECES, [128]), (CUDAGraphMode.FULL, [4, 32])],
    ids=["usual", "few", "one", "no pieces"],
)
def test_no_number_of_tokens_needs_another_kernel(mode, captured, ends):
    warmed = {*captured, *steps(mode, captured, ends)} - {None}
    counts = {*range(1, 270), *range(270, MOST, 331), 512, 1024, 1025, MOST}
    if mode is PIECES:
        counts = {next((size for size in captured if size >= n), n) for n in counts}
    for start, end in zip((0, *ends), ends, strict=False):  # Each range has a graph of its own.
        needed, ready = ([n for n in each if start < n <= end] for each in (counts, warmed))
        assert not kernels(calls, needed) - kernels(calls, ready)


@pytest.mark.oldest
@pytest.mark.parametrize("captured", [[4], USUAL], ids=["few", "usual"])
def test_no_number_of_requests_needs_another_kernel_for_a_mixer(captured):
    warmed = steps(CUDAGraphMode.PIECEWISE, captured, is_hybrid=True)
    assert kernels(mixer_calls, [*range(1, 70), REQUESTS]) == kernels(mixer_calls, warmed)


def test_the_usual_engine_takes_one_more_step():
    assert steps(PIECES, USUAL) == [None, 513]


@pytest.mark.parametrize("kind", ["is_hybrid", "use_mla"])
def test_vllm_still_compiles_the_decodes_that_its_mixed_batches_need(kind):
    assert steps(PIECES, USUAL, **{kind: True})[:4] == [16, 2, 1, None]


@pytest.mark.oldest
def test_a_mixer_decodes_with_drafts_and_without():
    found = steps(PIECES, [4, 32], drafts=3, is_hybrid=True)
    assert found[:6] == [16, 2, 1, "8 drafts", "4 drafts", None]
    assert found[-5:] == ["8 drafts", "4 drafts", "33 no drafts", "2 no drafts", "1 no drafts"]


def test_lightning_attention_gets_a_prefill():
    layer = Space(mamba_type=Space(name="LINEAR"))
    assert steps(PIECES, USUAL, layer=layer, is_hybrid=True)[-1] == "513 mixed"


def test_a_step_that_raises_ends_our_warm_up_and_not_the_engine():
    assert steps(CUDAGraphMode.NONE, [], fail=True) == [None, 513]
