"""Part of `contracts.py`: the takeovers of mixers, against vLLM's own Triton kernels."""

import dataclasses
from types import SimpleNamespace as Has
from unittest import mock

import torch
import triton.language as tl
from vllm.config import CacheConfig, VllmConfig, set_current_vllm_config
from vllm.config.mamba import MambaBackendEnum, MambaConfig
from vllm.forward_context import override_forward_context
from vllm.model_executor.layers.layernorm import RMSNormGated
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops import mamba_ssm, ssu_dispatch
from vllm.third_party.flash_linear_attention.ops import fused_recurrent
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionMetadata

from fusion_passes.vllm.table import PASSES
from fusion_passes.vllm.takeovers import delta_net as delta
from fusion_passes.vllm.takeovers import delta_net_layer
from fusion_passes.vllm.takeovers.delta_net_layer import DeltaNetLayer
from fusion_passes.vllm.takeovers.takeover import Installation, Place, Stage
from tests.harness import DEVICE, indices, parameter, randn

F32, I32 = torch.float32, torch.int32
CHANNELS, SLOTS = 2 * 16 + 2 * 32, 8
# A batch that sets one of these is vLLM's. Any other field must be known.
LEFT = {
    *("checkpoint", "flashinfer_checkpoint_plan", "aiter_checkpoint_chunk_indices"),
    *("write_pos_d", "is_flush_d", "replayssm_seq_lens_d", "replayssm_align_block_size"),
    *("convolve_decodes_separately", "aiter_prefill_metadata"),
}


def states():
    """With room for two drafted tokens."""
    torch.manual_seed(0)
    history = randn(SLOTS, 5, CHANNELS, dtype=F32)
    history = history.mT.contiguous() if is_conv_state_dim_first() else history
    return history, randn(SLOTS, 2, 32, 16, dtype=F32)


class Columns:
    """A projection that picks some of its input."""

    def __init__(self, start, size):
        self.start, self.output_size_per_partition = start, size

    def __call__(self, x):
        return x[:, self.start :][:, : self.output_size_per_partition].clone(), None


def delta_net(**changes):
    """It has its class's methods, one head of k and two of v."""
    layer, caches = object.__new__(QwenGatedDeltaNetAttention), states()
    with set_current_vllm_config(VllmConfig()):
        norm = RMSNormGated(32, 0.1, norm_before_gate=True)
    norm.weight, norm.forward = parameter(randn(32, dtype=F32)), norm.forward_native
    vars(layer).update(
        prefix="mixer", tp_size=1, num_k_heads=1, num_v_heads=2, head_k_dim=16, head_v_dim=32,
        key_dim=16, value_dim=64, activation="silu", beta_scale=1.0, use_replayssm=False,
        conv1d=Has(weight=randn(CHANNELS, 1, 4, dtype=F32), bias=None), kv_cache=caches,
        A_log=randn(2, dtype=F32), dt_bias=randn(2, dtype=F32) - 2, norm=norm,
        in_proj_qkvz=Columns(0, CHANNELS + 64), in_proj_ba=Columns(CHANNELS + 64, 4),
        out_proj=Columns(0, 64), gqa_interleaved_layout=False, disable_tp_for_ba_proj=False,
        enable_packed_recurrent_decode=True, _forward_method=layer.forward_cuda,
    )  # fmt: skip
    vars(layer).update(changes)
    return layer


def mamba2(**changes):
    """Of the same sizes."""
    layer, caches = object.__new__(MambaMixer2), states()
    conv = Has(weight=randn(CHANNELS, 1, 4, dtype=F32), bias=randn(CHANNELS, dtype=F32))
    rates, shifts, skips = randn(3, 2, dtype=F32)
    vars(layer).update(
        prefix="mixer", tp_size=1, n_groups=1, num_heads=2, head_dim=32, ssm_state_size=16,
        tped_intermediate_size=64, tped_conv_size=CHANNELS, tped_dt_size=2, activation="silu",
        conv1d=conv, conv_weights=conv.weight[:, 0], kv_cache=caches, A=-rates.exp(), D=skips,
        dt_bias=shifts, split_hidden_states_B_C_fn=lambda x: x.split([64, 16, 16], -1), num_spec=2,
        cache_config=CacheConfig(), is_blackwell=False,
        in_proj_groups=[0], use_replayssm=False, ssm_state_quantized=False,
    )  # fmt: skip
    vars(layer).update(changes)
    return layer


def install(layer, force=True, **mamba):
    compilation = Has(static_forward_context={"mixer": layer}, mode=3)
    config = Has(compilation_config=compilation, model_config=Has(dtype=F32))
    config.mamba_config = Has(**vars(MambaConfig()) | mamba)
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


def as_mambas(batch):
    """The same requests."""
    given = dict.fromkeys(f.name for f in dataclasses.fields(Mamba2AttentionMetadata))
    given = {name: None for name in given if not hasattr(Mamba2AttentionMetadata, name)}
    slots = batch.spec_state_indices_tensor
    slots = batch.non_spec_state_indices_tensor[:, None] if slots is None else slots
    given.update(
        num_prefills=0, num_prefill_tokens=0, num_decodes=len(slots), state_indices_tensor_d=slots,
        num_decode_tokens=batch.num_actual_tokens, query_start_loc_d=batch.spec_query_start_loc,
        num_accepted_tokens=batch.num_accepted_tokens,
    )  # fmt: skip
    return Mamba2AttentionMetadata(**given)


def step(layer, batch, rows):
    """Through the mixer's op. `rows` has room for any projections."""
    out, rows = torch.zeros(len(rows), 2, 32, device=DEVICE), rows.clone()
    context = Has(attn_metadata={"mixer": batch}, no_compile_layers={"mixer": layer})
    with override_forward_context(context):
        if isinstance(layer, MambaMixer2):
            layer.conv_ssm_forward(projected_states=rows[:, 2:], output=out.flatten(1))
        elif DeltaNetLayer().serves(layer):
            out = layer._forward_method(rows)
        else:
            mixed, _, b, a = (x.contiguous() for x in rows.split([CHANNELS, 64, 2, 2], 1))
            layer._forward_core(mixed_qkv=mixed, b=b, a=a, core_attn_out=out)
    return out


def decodes_and_drafts_agree(build, method, convert):
    theirs, ours = build(), build()
    report = install(ours).report
    assert report.counts == {"linear_attention": 1} and len(report.skipped) == 1, report
    getattr(ours, method).theirs = None
    rejections = [([0, 3, 6], [1, 1]), ([0, 3, 5], [3, 2]), ([0, 1, 4], [1, 2])]
    for batch in (decodes(3, 7, 0), *(drafts(*each) for each in rejections), decodes(4)):
        rows = randn(batch.num_actual_tokens + 1, CHANNELS + 68, dtype=F32)
        got, expected = ((step(x, convert(batch), rows), x.kv_cache) for x in (ours, theirs))
        if build is mamba2 and batch.num_decodes == 3:  # vLLM leaves anything in a padding row.
            expected[0][2] = 0
        torch.testing.assert_close(got, expected)


def other_batches_stay_with_vllm():
    assert {f.name for f in dataclasses.fields(GDNAttentionMetadata)} - delta._FIELDS.known <= LEFT
    install(layer := delta_net())
    mixed, unknown = drafts([0, 3, 6], [1, 1]), decodes(3)
    mixed.num_decodes, unknown.added_later = 1, True
    for batch in (None, batch_of(3, num_prefills=1), mixed, unknown):
        with mock.patch.object(layer._forward_core, "theirs") as theirs:
            step(layer, batch, randn(6, CHANNELS + 68, dtype=F32))
        theirs.assert_called_once()
    install(layer := mamba2())
    mixed, unknown, unsized = (as_mambas(drafts([0, 3, 6], [1, 1])) for _ in range(3))
    mixed.num_prefills, unknown.added_later, unsized.num_accepted_tokens = 1, True, None
    for batch in (None, mixed, unknown, unsized):
        with mock.patch.object(layer.conv_ssm_forward, "theirs") as theirs:
            step(layer, batch, randn(6, CHANNELS + 68))
        theirs.assert_called_once()


def the_whole_layer_is_taken_only_as_we_know_it():
    def core(mixed_qkv, b, a, core_attn_out):
        core_attn_out[:2] = (mixed_qkv[:, 32:].view(-1, 2, 32) * b[..., None] + a[..., None])[:2]

    theirs, ours = (delta_net(_forward_core=core) for _ in range(2))
    install(ours)
    assert ours._forward_method.__name__ == "packed_forward"
    rows = randn(3, CHANNELS + 68, dtype=F32)
    torch.testing.assert_close(step(ours, None, rows), step(theirs, None, rows))

    gate_first, doubled = delta_net(), delta_net(_output_projection=lambda x, z: 2 * x.flatten(1))
    gate_first.norm.norm_before_gate = False
    cases = [(gate_first, "not the one that we know"), (doubled, "not the one that we know")]
    for layer, reason in (*cases, (delta_net(gqa_interleaved_layout=True), "are interleaved")):
        report = install(layer).report
        assert report.counts == {"linear_attention": 1} and reason in str(report), report
        assert layer._forward_method == layer.forward_cuda


def only_a_graph_has_marks():
    """Elsewhere each would copy a projection."""
    install(layer := delta_net(_forward_core=lambda **_: None))
    for is_compiling in (False, True):
        with (
            mock.patch.object(torch.compiler, "_is_compiling_flag", is_compiling),
            mock.patch.object(delta_net_layer, "in_any_layout", wraps=torch.clone) as mark,
        ):
            step(layer, None, randn(3, CHANNELS + 68, dtype=F32))
        assert mark.call_count == 2 * is_compiling


def what_is_left_is_named():
    cases = [
        (install(delta_net(use_replayssm=True)), "as with ReplaySSM"),
        (install(delta_net(activation="gelu")), "not SiLU"),
        (install(delta_net(_forward_core=print)), "set on the instance"),
        (install(mamba2(cache_config=Has(mamba_cache_mode="all"))), "prefix caching moves"),
        (install(mamba2(), enable_stochastic_rounding=True), "round the state stochastically"),
        (install(mamba2(), False, backend=MambaBackendEnum.FLASHINFER), "only against Mamba2's"),
        (install(Has(mamba_type=Has(name="MAMBA1"))), "Namespace hides its convolution and state"),
    ]
    for installation, reason in cases:
        assert not installation.report.counts and reason in str(installation.report), reason
    installation = install(layer := delta_net())
    assert "prefills and mixed batches keep" in str(installation.report)
    installation.undo()
    assert not {"_forward_core", "_forward_core_rocm"} & vars(layer).keys()
    assert layer._forward_method == layer.forward_cuda


def check_all():
    if DEVICE == "cpu":  # The interpreter cannot see `tl.exp` under another name.
        fused_recurrent.exp = lambda x: tl.exp(x)
        mamba_ssm.fast_exp = lambda x: tl.exp(x)
    ssu_dispatch._mamba_ssu_backend = ssu_dispatch.TritonSSUBackend(MambaConfig())
    decodes_and_drafts_agree(delta_net, "_forward_core", lambda batch: batch)
    decodes_and_drafts_agree(mamba2, "conv_ssm_forward", as_mambas)
    if DeltaNetLayer().serves(delta_net()):
        the_whole_layer_is_taken_only_as_we_know_it()
        only_a_graph_has_marks()
    other_batches_stay_with_vllm()
    what_is_left_is_named()
