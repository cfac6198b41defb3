"""What the op is given for cos and sin: never a whole table that Inductor would not have stored."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import fusion_passes
from fusion_passes.testing import RecordingBackend, assert_same_results
from fusion_patterns.graph.layout import storage_owner
from tests.harness import DEVICE, check, indices, randn
from tests.patterns.spellings import rope, rope_by_pairs, rope_interleaved

FUSED = torch.ops.fusion.qk_norm_rope.default
ROWS = 999


def layers(angles, turn=rope_by_pairs):
    """Two layers, in which q and k each work out their own cos and sin."""

    def function(q, k, table, positions):
        for _ in range(2):
            q, k = (turn(x, *(a[:, None] for a in angles(table, positions, x))) for x in (q, k))
            q, k = q + k[:, :1], k + q[:, :1]
        return q, k

    return function


def inputs(positions=(3, -2, 8)):
    table = randn(ROWS, 16, dtype=torch.float32)
    return randn(3, 4, 16), randn(3, 2, 16), table, indices(positions)


def owners(backend):
    """The tensors that hold the cos and sin of all layers."""
    assert backend.report.counts == {"qk_norm_rope": 2}, str(backend.report)
    return {storage_owner(each) for call in backend.calls(FUSED) for each in call.args[2:4]}


def twice(halves):
    return [torch.cat((half, half), -1) for half in halves]


READ_IN_PLACE = {
    "cast table": lambda t, p, x: t.to(x.dtype).index_select(0, p).chunk(2, -1),
    "cast rows": lambda t, p, x: [a.to(x.dtype) for a in t[p].chunk(2, -1)],
    "cast and cut": lambda t, p, x: [a[p + 0] for a in t.to(x.dtype)[5:900].chunk(2, -1)],
    "every second": lambda t, p, x: (t.to(x.dtype)[:, ::2][p], t.to(x.dtype)[:, 1::2][p]),
    "pairs": lambda t, p, x: t.unflatten(1, (8, 2))[p].to(x.dtype).unbind(-1),
    "negated": lambda t, p, x: (t[:, :8].to(x.dtype)[p], (-t[:, 8:]).to(x.dtype)[p]),
    "joined": lambda t, p, x: [a.to(x.dtype)[p] for a in twice(t.chunk(2, -1))],
    "repeated": lambda t, p, x: t.to(x.dtype).repeat_interleave(2, -1)[p].chunk(2, -1),
    "no lookup": lambda t, p, x: t.to(x.dtype)[7:10].chunk(2, -1),
}


@pytest.mark.oldest
@pytest.mark.parametrize("name", READ_IN_PLACE)
def test_the_op_reads_the_stored_table(name):
    turn = {"joined": rope, "repeated": rope_interleaved}.get(name, rope_by_pairs)
    backend = check(layers(READ_IN_PLACE[name], turn), *inputs((3, 2, 8)))
    assert [owner.op for owner in owners(backend)] == ["placeholder"]
    options = backend.calls(FUSED)[0].kwargs
    assert ("positions" in options) == ("check_indices" in options) == (name != "no lookup")


def computed(t, p, x):
    turns = p[:, None] * t[0, :8]
    return turns.cos().to(x.dtype), turns.sin().to(x.dtype)


ROWS_FIRST = {
    "scaled": lambda t, p, x: (t * 1.5).to(x.dtype)[p].chunk(2, -1),
    "scaled and cut": lambda t, p, x: (t * 1.5).to(x.dtype)[7:10].chunk(2, -1),
    "coarse": lambda t, p, x: t.to(torch.float8_e5m2).to(x.dtype)[p].chunk(2, -1),
    "longer": lambda t, p, x: torch.cat((t, t)).to(x.dtype)[p].chunk(2, -1),
    "unequal": lambda t, p, x: (t[:500, :8][p].to(x.dtype), t[:, 8:][p].to(x.dtype)),
    "embedding": lambda t, p, x: F.embedding(p.abs(), t).to(x.dtype).chunk(2, -1),
    "computed": computed,
}


@pytest.mark.newest
@pytest.mark.parametrize("name", ROWS_FIRST)
def test_other_angles_are_computed_once_and_for_the_tokens_only(name):
    backend = check(layers(ROWS_FIRST[name]), *inputs())
    sizes = [owner.meta["val"].numel() for owner in owners(backend)]
    assert sum(sizes) == 3 * 16 and "positions" not in backend.calls(FUSED)[0].kwargs


def test_a_rounding_coarser_than_the_result_stays():
    q, k, *rest = inputs()
    function = layers(lambda t, p, x: t.bfloat16()[p].chunk(2, -1))
    assert "positions" not in check(function, q.float(), k.float(), *rest).calls(FUSED)[0].kwargs


def test_negative_positions_count_from_the_end_of_a_cut_table():
    backend = check(layers(READ_IN_PLACE["cast and cut"]), *inputs())
    assert backend.calls(FUSED)[0].args[2].meta["val"].shape[0] == 895


@pytest.mark.oldest
@pytest.mark.slow
def test_inductor_stores_no_table():
    def function(*arguments):
        ways = READ_IN_PLACE["cast table"], ROWS_FIRST["scaled"], ROWS_FIRST["scaled and cut"]
        return [layers(way)(*arguments) for way in ways]

    backend, arguments = fusion_passes.backend(force=True), inputs((3, 2, 8))
    with torch.no_grad():
        got, code = run_and_get_code(torch.compile(function, backend=backend), *arguments)
    assert backend.report.counts == {"qk_norm_rope": 6}, str(backend.report)
    sizes = re.findall(r"= empty_strided_\w+\(\(([\d, ]+)\)", "".join(code))
    assert sizes and all(math.prod(map(int, re.findall(r"\d+", size))) < ROWS for size in sizes)
    for ours, theirs in zip(sum(got, ()), sum(function(*arguments), ()), strict=True):
        assert (ours - theirs).float().norm() < 0.02 * theirs.float().norm()


@pytest.mark.skipif(DEVICE == "cuda", reason="the assertion would end the process")
def test_a_position_past_a_cut_table_fails():
    function = torch.compile(layers(READ_IN_PLACE["cast and cut"]), backend=RecordingBackend())
    with pytest.raises(Exception, match="out of bounds"):
        function(*inputs((0, 895, 1)))


@pytest.mark.slow
@pytest.mark.newest
def test_a_table_that_changes_between_lookups():
    def function(q, k, table, positions):
        layer = layers(READ_IN_PLACE["cast table"])
        q, k = layer(q, k, table, positions)
        table.mul_(-0.5), positions.add_(1)
        return layer(q, k, table, positions)

    backend = fusion_passes.backend(force=True)
    assert_same_results(function, *inputs((3, 2, 8)), backend=backend)
    assert backend.report.counts == {"qk_norm_rope": 4}, str(backend.report)
