"""Part of `contracts.py`: the takeover of a delta net, against vLLM's own Triton kernels."""

import dataclasses
from types import SimpleNamespace as Has
from unittest import mock

import torch
import triton.language as tl
from vllm.forward_context import override_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.third_party.flash_linear_attention.ops import fused_recurrent
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata

from fusion_passes.vllm.table import PASSES
from fusion_passes.vllm.takeovers import mixers
from fusion_passes.vllm.takeovers.takeover import Installation, Place, Stage
from tests.harness import DEVICE, indices, randn

F32, I32 = torch.float32, torch.int32
CHANNELS, SLOTS = 2 * 16 + 2 * 32, 8
# A batch that sets one of these is vLLM's. Any other field must be known.
LEFT = {
    *("checkpoint", "flashinfer_checkpoint_plan", "aiter_checkpoint_chunk_indices"),
    *("write_pos_d", "is_flush_d", "replayssm_seq_lens_d", "replayssm_align_block_size"),
    *("convolve_decodes_separately", "aiter_prefill_metadata"),
}


def delta_net(**changes):
    """It has its class's methods, one head of k and two of v, and room for two drafted tokens."""
    torch.manual_seed(0)
    layer, history = (
        object.__new__(QwenGatedDeltaNetAttention),
        randn(SLOTS, 5, CHANNELS, dtype=F32),
    )
    history = history.mT.contiguous() if is_conv_state_dim_first() else history
    vars(layer).update(
        prefix="mixer", tp_size=1, num_k_heads=1, num_v_heads=2, head_k_dim=16, head_v_dim=32,
        key_dim=16, value_dim=64, activation="silu", beta_scale=1.0, use_replayssm=False,
        conv1d=Has(weight=randn(CHANNELS, 1, 4, dtype=F32), bias=None),
        A_log=randn(2, dtype=F32), dt_bias=randn(2, dtype=F32) - 2,
        kv_cache=(history, randn(SLOTS, 2, 32, 16, dtype=F32)),
        enable_packed_recurrent_decode=True, _forward_method=layer.forward_cuda,
    )  # fmt: skip
    vars(layer).update(changes)
    return layer


def install(layer, force=True):
    compilation = Has(static_forward_context={"mixer": layer})
    config = Has(compilation_config=compilation, model_config=Has(dtype=F32))
    installation = Installation("linear_attention", PASSES["linear_attention"].takeovers)
    installation.advance(Stage.READY, Place(torch.device(DEVICE), force, config))
    return installation


def batch_of(tokens, **fields):
    counts = [f.name for f in dataclasses.fields(GDNAttentionMetadata) if f.type in (int, "int")]
    return GDNAttentionMetadata(**dict.fromkeys(counts, 0) | fields | {"num_actual_tokens": tokens})


def decodes(*slots):
    count = len(slots)
    return batch_of(count, num_decodes=count, non_spec_state_indices_tensor=indices(slots, I32))


def drafts(starts, accepted):
    return batch_of(
        starts[-1], num_spec_decodes=2, spec_sequence_masks=indices([1, 1], torch.bool),
        spec_query_start_loc=indices(starts, I32), num_accepted_tokens=indices(accepted, I32),
        spec_state_indices_tensor=indices([[3, 1, 6], [7, 2, 5]], I32),
    )  # fmt: skip


def step(layer, batch, rows):
    out = torch.zeros(len(rows), 2, 32, device=DEVICE)
    mixed, b, a = (x.contiguous() for x in rows.clone().split([CHANNELS, 2, 2], 1))
    with override_forward_context(Has(attn_metadata={"mixer": batch})):
        layer._forward_core(mixed_qkv=mixed, b=b, a=a, core_attn_out=out)
    return out


def decodes_and_drafts_agree():
    theirs, ours = delta_net(), delta_net()
    assert install(ours).report.counts == {"linear_attention": 1}
    ours._forward_core.theirs = None
    rejections = [([0, 3, 6], [1, 1]), ([0, 3, 5], [3, 2]), ([0, 1, 4], [1, 2])]
    for batch in (decodes(3, 7, 0), *(drafts(*each) for each in rejections), decodes(4)):
        rows = randn(batch.num_actual_tokens + 1, CHANNELS + 4, dtype=F32)
        got, expected = ((step(x, batch, rows), x.kv_cache) for x in (ours, theirs))
        torch.testing.assert_close(got, expected)


def other_batches_stay_with_vllm():
    assert {f.name for f in dataclasses.fields(GDNAttentionMetadata)} - mixers._FIELDS.known <= LEFT
    install(layer := delta_net())
    mixed, unknown = drafts([0, 3, 6], [1, 1]), decodes(3)
    mixed.num_decodes, unknown.added_later = 1, True
    for batch in (None, batch_of(3, num_prefills=1), mixed, unknown):
        with mock.patch.object(layer._forward_core, "theirs") as theirs:
            step(layer, batch, randn(6, CHANNELS + 4))
        theirs.assert_called_once()


def what_is_left_is_named():
    cases = [
        (delta_net(), False, "FUSION_PASSES_FORCE=1 fuses it anyway"),
        (delta_net(use_replayssm=True), True, "as with ReplaySSM"),
        (delta_net(activation="gelu"), True, "not SiLU"),
        (delta_net(_forward_core=print), True, "set on the instance"),
        (object.__new__(MambaMixer2), True, "MambaMixer2 hides its convolution and state"),
    ]
    for layer, force, reason in cases:
        report = install(layer, force).report
        assert not report.counts and reason in str(report), report
    installation = install(layer := delta_net())
    assert "prefills and mixed batches keep" in str(installation.report)
    installation.undo()
    assert "_forward_core" not in vars(layer)


def check_all():
    if DEVICE == "cpu":  # The interpreter cannot see `tl.exp` under another name.
        fused_recurrent.exp = lambda x: tl.exp(x)
    decodes_and_drafts_agree()
    other_batches_stay_with_vllm()
    what_is_left_is_named()
