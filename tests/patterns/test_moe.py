"""The rules of the `moe` pass, on transformers' blocks and on look-alikes."""

import pytest
import torch
import torch.nn.functional as F

from fusion_kernels.cards.card import HOPPER
from fusion_passes.testing import RecordingBackend
from fusion_passes.testing.accuracy import assert_accurate
from tests.families import in_float64, tiny_model
from tests.harness import check, randn

pytestmark = pytest.mark.slow
ops = torch.ops.fusion
GROUPED = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0}
BLOCKS = {
    "qwen3_moe": {"num_experts": 12, "num_experts_per_tok": 3, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 8},
    "gpt_oss": {"num_local_experts": 8},
    "deepseek_v3": GROUPED,
    "deepseek_v2": {**GROUPED, "topk_method": "group_limited_greedy", "routed_scaling_factor": 2.0},
    "ernie4_5_moe": {
        "moe_num_experts": 8,
        "moe_k": 2,
        "moe_layer_start_index": 0,
        "moe_intermediate_size": 32,
    },
    "olmoe": {"num_experts": 8, "num_experts_per_tok": 1},
}


def check_block(family, implementation, tokens, backend, dynamic=False):
    model = tiny_model(family, layers=1, **BLOCKS.get(family, {"num_local_experts": 4}))
    for name, tensor in model.state_dict().items():
        if "bias" in name:
            tensor += 0.2 * torch.randn_like(tensor)
    model.set_experts_implementation(implementation)
    block, exact = (each.model.layers[0].mlp for each in (model, in_float64(model)))
    x = randn(1, tokens, 64)
    compiled = torch.compile(block, backend=backend, dynamic=dynamic, fullgraph=True)
    results = compiled(x), block(x), exact(x.double())
    assert_accurate(*(each[0] if isinstance(each, tuple) else each for each in results))
    return backend


@pytest.mark.parametrize("family", BLOCKS)
@pytest.mark.parametrize(("implementation", "tokens"), [("batched_mm", 1), ("grouped_mm", 3)])
def test_blocks_of_transformers(family, implementation, tokens):
    backend = check_block(family, implementation, tokens, RecordingBackend(["moe"]))
    assert backend.report.counts == {"moe": 3} and not backend.reasons, str(backend.report)
    left = {str(node.target) for node in backend.after[0].graph.nodes}
    gone = ["topk", "sort", "index"] + ["sum"] * (family != "ernie4_5_moe")  # It clamps that sum.
    assert not [name for name in left if any(op in name for op in gone)]


@pytest.mark.parametrize("implementation", ["batched_mm", "grouped_mm"])
def test_dynamic_shapes(implementation):
    backend = check_block("deepseek_v3", implementation, 5, RecordingBackend(["moe"]), dynamic=True)
    assert backend.report.counts == {"moe": 3}, str(backend.report)


def test_a_prefill_keeps_its_experts():
    backend = RecordingBackend(["moe"], force=False, card=HOPPER)
    torch.compile(tiny_model("mixtral", 1).model.layers[0].mlp, backend=backend)(randn(1, 65, 64))
    assert backend.report.counts == {"moe": 1} and backend.calls(ops.moe_route.default)
    assert ("moe", "above 64 tokens the experts stay with PyTorch") in backend.reasons


def routed(logits, bias, fill=-torch.inf, ranked_by=None, weighted_by=None):
    scores = logits.sigmoid()
    keys = scores + bias
    merit = (keys if ranked_by is None else ranked_by(logits)).view(3, 4, 4).amax(-1)
    marks = torch.zeros_like(merit).scatter(1, merit.topk(2).indices, 1)
    is_open = marks[..., None].expand(3, 4, 4).reshape(3, 16).bool()
    ids = keys.masked_fill(~is_open, fill).topk(3).indices
    return (scores if weighted_by is None else weighted_by(logits)).gather(1, ids), ids


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"fill": 0.0}, "count as 0.0, which may still win"),
        ({"ranked_by": torch.neg}, "not ranked by the scores that choose"),
        ({"weighted_by": torch.tanh}, "not the chosen experts' scores"),
    ],
)
def test_look_alikes_of_routing(change, reason):
    inputs = randn(3, 16, dtype=torch.float32), randn(16, dtype=torch.float32)
    backend = check(lambda *x: routed(*x, **change), *inputs, passes=["moe"])
    assert backend.report.counts == ({} if reason else {"moe": 1})
    assert reason is None or reason in str(backend.report)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.softmax(0).topk(2),
        lambda x: x.softmax(1).topk(2, dim=0),
        lambda x: x.softmax(1).topk(2, largest=False),
        lambda x: x.topk(2),
    ],
)
def test_another_top_k_is_left_alone(function):
    assert not check(function, randn(3, 8, dtype=torch.float32), passes=["moe"]).report.counts


def mixture(x, scores, gate_up, down, spoil=None):
    weights, ids = scores.topk(2)
    ids = ids.flatten() - 1 if spoil == "ids" else ids.flatten()
    rows = x.repeat(2, 1) if spoil == "rows" else x.repeat_interleave(2, 0)
    gate, up = (gate_up[ids] @ rows[..., None]).squeeze(2).chunk(2, 1)
    gate, up = (up, gate) if spoil == "halves" else (gate, up)
    if spoil == "blocks":
        gate, up = (gate_up[ids] @ rows[..., None]).view(6, 2, 16).chunk(2, 2)
    inner = F.relu(gate) * up if spoil == "gate" else F.silu(gate) * up
    parts = (down[ids.flip(0) if spoil == "experts" else ids] @ inner.reshape(6, 16, 1)).view(
        3, 2, 16
    )
    return (parts * weights[..., None]).sum(1), parts + 1 if spoil == "reader" else x


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        ("rows", "not each token's row"),
        ("halves", "not the two halves of one layer"),
        ("experts", "not the two halves of one layer"),
        ("blocks", "not the two halves of one layer"),
        ("gate", "not a gate"),
        ("reader", "second consumer"),
    ],
)
def test_look_alikes_of_experts(spoil, reason):
    sizes = (3, 16), (3, 4), (4, 32, 16), (4, 16, 16)
    inputs = [randn(*size, dtype=torch.float32) for size in sizes]
    backend = check(lambda *x: mixture(*x, spoil), *inputs, passes=["moe"])
    assert not backend.report.counts and reason in str(backend.report)


def sorted_mixture(x, scores, gate_up, down, form):
    weights, ids = scores.softmax(1).topk(2)
    if form == "every expert":
        gate, up = (x @ gate_up.mT).chunk(2, 2)
        shares = torch.zeros_like(scores).scatter(1, ids, weights)
        return ((F.silu(gate) * up) @ down.mT * shares.T[..., None]).sum(0)
    experts, order = ids.flatten().sort()
    ends = experts.float().histc(4, 0, 3).cumsum(0, dtype=torch.int32)
    gate, up = torch._grouped_mm(x[order // 2], gate_up.mT, ends).chunk(2, 1)
    parts = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)
    if form == "index_add":
        return torch.zeros_like(x).index_add(0, order // 2, parts * weights.view(6, 1)[order])
    if form == "weighted first":
        parts, weights = parts * weights.view(6, 1)[order], None
    elif form == "unsorted weights":
        parts, weights = parts * weights.view(6, 1), None
    elif form == "normalised":
        parts = F.rms_norm(parts, (16,), eps=1e-6)
    if form == "sorted twice":
        parts = parts[order]
    elif form == "added to":
        parts = torch.ones_like(parts).index_add(0, order, parts)
    else:
        parts = torch.empty_like(parts).index_copy_(0, order, parts)
    parts = parts.view(3, 2, 16)
    return (parts if weights is None else parts * weights[..., None]).sum(1)


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ("weighted last", None),
        ("weighted first", None),
        ("unsorted weights", "not in the order of the experts' results"),
        ("sorted twice", "does not go straight into a weighted sum"),
        ("added to", "does not go straight into a weighted sum"),
        ("index_add", "does not go straight into a weighted sum"),
        ("normalised", "does not go straight into a weighted sum"),
        ("every expert", "neither by grouped products nor by batched ones"),
    ],
)
def test_experts_are_fused_or_have_one_reason(form, reason):
    inputs = [randn(*size) for size in ((3, 16), (3, 4), (4, 32, 16), (4, 16, 16))]
    backend = RecordingBackend(["moe"])
    found = torch.compile(sorted_mixture, backend=backend, fullgraph=True)(*inputs, form)
    expected = sorted_mixture(*inputs, form)
    assert (found - expected).norm() < 0.02 * expected.norm()
    assert backend.report.counts == {"moe": 1 if reason else 2}
    assert [reason in skip.reason for skip in backend.report.skipped] == [True] * bool(reason)


def test_ids_of_any_origin_wrap_as_indices_do():
    sizes = (3, 16), (3, 4), (4, 32, 16), (4, 16, 16)
    inputs = [randn(*size, dtype=torch.float32) for size in sizes]
    inputs[1][0, 0] = 9  # Its id becomes -1.
    assert check(lambda *x: mixture(*x, "ids"), *inputs, passes=["moe"]).report.counts == {"moe": 1}


@pytest.mark.parametrize("implementation", ["batched_mm", "grouped_mm"])
def test_experts_behind_a_router_that_is_no_top_k(implementation):
    backend = check_block("phimoe", implementation, 3, RecordingBackend(["moe"]))
    assert backend.report.counts == {"moe": 1} and backend.calls(ops.moe_experts.default)


def test_one_token_and_one_expert_as_a_gpu_spells_them():
    def product(matrices, rows):
        return (matrices.squeeze(0) @ rows[..., None].squeeze(0))[None].squeeze(2)

    def function(x, scores, gate_up, down):
        weights, ids = scores.topk(1)
        gate, up = product(gate_up[ids.flatten()], x).chunk(2, 1)
        parts = product(down[ids.flatten()], F.silu(gate) * up) * weights
        return parts.view(1, 1, 16).sum(1)

    inputs = [randn(*size) for size in ((1, 16), (1, 4), (4, 48, 16), (4, 16, 24))]
    assert check(function, *inputs, passes=["moe"]).calls(ops.moe_experts.default)
