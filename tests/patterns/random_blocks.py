"""Decoder blocks drawn from spellings, sizes, strides, extra consumers and look-alikes.

`python -m tests.patterns.random_blocks FIRST COUNT` checks the blocks of so many seeds.
"""

import random
import sys
from collections import Counter

import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.fx.experimental.proxy_tensor import make_fx

from fusion_passes.pipeline import Pipeline
from fusion_passes.testing import as_float64, assert_accurate
from tests.harness import DEVICE
from tests.patterns import spellings
from tests.patterns.spellings import unit, wide

NORMS = [
    spellings.norm,
    lambda x, w: F.rms_norm(x, w.shape, w, 1e-5),
    lambda x, w: (unit(x) * (1 + wide(w))).to(x.dtype),
    lambda x, w: (wide(x) / (wide(x) * wide(x)).mean(-1, True).add(1e-6).sqrt()).to(x.dtype) * w,
    lambda x, w: (wide(w) * unit(x, 1e-3)).to(x.dtype),
]
NOT_NORMS = [
    lambda x, w: F.layer_norm(x, w.shape, w),
    lambda x, w: (wide(x) * (wide(x).pow(2).mean((0, -1), True) + 1e-2).rsqrt()).to(x.dtype) * w,
    lambda x, w: (wide(x) * (wide(x).abs().mean(-1, True) + 1e-6).rsqrt()).to(x.dtype) * w,
    lambda x, w: (wide(x) * (wide(x).roll(1, 0).add(1).pow(2).mean(-1, True)).rsqrt()).to(x.dtype),
]


def _halves(x, cos, sin, sign=1):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat((-sign * b, a), -1) * sin


def _partial(x, cos, sin):
    n = x.shape[-1] // 2
    return torch.cat((spellings.rope(x[..., :n], cos[..., :n], sin[..., :n]), x[..., n:]), -1)


def _by_pairs(spelling):
    return lambda x, cos, sin: spelling(x, *(t[..., : x.shape[-1] // 2] for t in (cos, sin)))


ROPES = [
    spellings.rope,
    spellings.rope_interleaved,
    _partial,
    _by_pairs(spellings.rope_by_pairs),
    _by_pairs(spellings.rope_interleaved_by_pairs),
]
NOT_ROPES = [
    lambda x, cos, sin: _halves(x, cos, sin, sign=-2),
    lambda x, cos, sin: x * cos + x.flip(-1) * sin,
    lambda x, cos, sin: x * cos + torch.cat((-x.chunk(2, -1)[0], x.chunk(2, -1)[1]), -1) * sin,
]
GATES = [
    lambda g, u: F.silu(g) * u,
    lambda g, u: u * (g * g.sigmoid()),
    lambda g, u: F.gelu(g) * u,
    lambda g, u: F.gelu(g, approximate="tanh") * u,
    lambda g, u: F.silu(g.clamp(max=1.0)) * (u.clamp(-1, 1) + 1),
]
NOT_GATES = [
    lambda g, u: g.sigmoid() * u,
    lambda g, u: F.silu(g) + u,
    lambda g, u: g * g.tanh() * u,
]


def _eager(q, k, v, mask, axis=-1):
    scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(
        ~mask, -30.0 if axis != -1 else -torch.inf
    )
    return wide(scores).softmax(axis).to(q.dtype) @ v


ATTENTIONS = [
    F.scaled_dot_product_attention,
    _eager,
    lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask, scale=0.2),
]
NOT_ATTENTIONS = [
    lambda q, k, v, mask: _eager(q, k, v, mask, axis=-2),
    lambda q, k, v, mask: ((q @ k.mT / 4).sigmoid() * mask) @ v / 4,
]
# The passes that must find nothing once all of a block's parts of that kind are look-alikes.
PARTS = {
    "add_rms_norm": (NORMS, NOT_NORMS),
    "qk_norm_rope": (ROPES, NOT_ROPES),
    "gated_activation": (GATES, NOT_GATES),
    "attention": (ATTENTIONS, NOT_ATTENTIONS),
}


class Block:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        torch.manual_seed(seed)
        self.spoilt = {name for name in PARTS if rng.random() < 0.15}
        self.norm, self.rope, self.gate, self.attend = (
            rng.choice(spelt[name in self.spoilt]) for name, spelt in PARTS.items()
        )
        self.dtype = rng.choice((torch.bfloat16, torch.float16))
        batch, tokens, hidden = (
            rng.choice((1, 2, 3)),
            rng.choice((1, 1, 2, 5)),
            rng.choice((16, 24, 40)),
        )
        self.kv_heads, self.dim = rng.choice((1, 2)), rng.choice((8, 16, 24))
        self.heads, inner = self.kv_heads * rng.choice((1, 2, 3)), rng.choice((8, 20, 32))
        self.choices = {name: rng.random() < 0.5 for name in ("packed", "qk_norm", "bias", "cache")}
        self.choices["gate_up"] = rng.choice(("apart", "halves", "interleaved"))
        self.returned = {index for index in range(14) if rng.random() < 0.08}
        slots, widths = tokens + rng.choice((0, 3)), (self.heads + 2 * self.kv_heads) * self.dim
        first = slots - tokens if self.choices["cache"] else 0
        keys = slots if self.choices["cache"] else tokens
        places = torch.arange(first, first + tokens, device=DEVICE)
        angles = 3 * torch.randn(batch, 1, tokens, self.dim, device=DEVICE)
        self.inputs = [
            *(self._drawn(batch, tokens, hidden) for _ in range(2)),
            *(self._strided(each.to(self.dtype)) for each in (angles.cos(), angles.sin())),
            *(self._drawn(batch, self.kv_heads, slots, self.dim) for _ in range(2)),
            places,
            torch.arange(keys, device=DEVICE) <= places[:, None],
            *(self._drawn(n, scale=0.3, mean=1) for n in (hidden, hidden, self.dim, self.dim)),
            self._drawn(widths),
            *(
                self._drawn(n, k, scale=k**-0.5)
                for n, k in (
                    (widths, hidden),
                    (hidden, self.heads * self.dim),
                    (2 * inner, hidden),
                    (hidden, inner),
                )
            ),
        ]

    def _drawn(self, *shape, scale=1.0, mean=0.0):
        return self._strided((mean + scale * torch.randn(shape, device=DEVICE)).to(self.dtype))

    def _strided(self, x):
        """The same values in padded rows, in every second place, or with the last axes swapped."""
        layout = self.rng.choice(("dense",) * 5 + ("padded", "spaced", "swapped"))
        if layout == "swapped" and x.dim() > 1:
            return x.mT.contiguous().mT
        room = x.new_zeros(*x.shape[:-1], 2 * x.shape[-1] + 1)
        views = {"padded": room[..., 1 : x.shape[-1] + 1], "spaced": room[..., 1::2]}
        return views[layout].copy_(x) if layout in views else x

    def __call__(self, x, added, cos, sin, k_cache, v_cache, places, mask, *weights):
        *gains, bias, qkv, out, gate_up, down = weights
        chosen, seen = self.choices, []

        def step(tensor):
            seen.append(tensor)
            return tensor

        x = step(x + added)
        y = step(self.norm(x, gains[0]))
        sizes = [n * self.dim for n in (self.heads, self.kv_heads, self.kv_heads)]
        if chosen["packed"]:
            rows = F.linear(y, qkv, bias if chosen["bias"] else None).split(sizes, -1)
        else:
            pairs = zip(qkv.split(sizes), bias.split(sizes), strict=True)
            rows = [F.linear(y, w, b if chosen["bias"] else None) for w, b in pairs]
        q, k, v = (step(each.unflatten(-1, (-1, self.dim))) for each in rows)
        if chosen["qk_norm"]:
            q, k = self.norm(q, gains[2]), step(self.norm(k, gains[3]))
        q, k = (step(self.rope(each.transpose(1, 2), cos, sin)) for each in (q, k))
        v = v.transpose(1, 2)
        if chosen["cache"]:
            k, v = k_cache.index_copy_(2, places, k), v_cache.index_copy_(2, places, v)
        k, v = (each.repeat_interleave(self.heads // self.kv_heads, 1) for each in (k, v))
        attended = step(self.attend(q, k, v, mask)).transpose(1, 2).flatten(2)
        x = step(x + step(F.linear(attended, out)))
        y = step(self.norm(x, gains[1]))
        if chosen["gate_up"] == "apart":
            gate, up = (F.linear(y, each) for each in gate_up.chunk(2))
        else:
            both = F.linear(y, gate_up)
            gate, up = (
                both.chunk(2, -1)
                if chosen["gate_up"] == "halves"
                else (both[..., ::2], both[..., 1::2])
            )
        x = x + F.linear(step(self.gate(step(gate), up)), down)
        return x, *(each for index, each in enumerate(seen) if index in self.returned)

    def run(self, function, convert):
        """The results, then the caches."""
        inputs = convert(self.inputs)
        inputs[4:6] = (
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=DEVICE).copy_(x)
            for x in inputs[4:6]
        )
        return [*function(*inputs), *inputs[4:6]]


@torch.no_grad()
def check_block(seed):
    """Traced as Inductor traces it, but without Dynamo, which would take most of the time."""
    block = Block(seed)
    functional = torch.func.functionalize(lambda *inputs: block(*inputs))
    module = make_fx(functional, select_decomp_table(), "fake")(*block.inputs)
    module.graph.eliminate_dead_code()
    view_to_reshape(module)
    report = Pipeline(force=True, strict=True).rewrite(module.graph)
    module.graph.lint()
    module.recompile()
    assert not block.spoilt & {*+report.counts}, f"a look-alike was fused: {report}"
    # The rule compares two sizes of rounding noise, which takes more than a handful of values.
    sides, draws = ((module, list), (block, list), (block, as_float64)), []
    for _ in range(8):
        for x in block.inputs[:2]:
            x.normal_()
        draws.append([block.run(*side) for side in sides])
    for index in range(len(draws[0][0])):
        assert_accurate(*(torch.stack([draw[side][index] for draw in draws]) for side in range(3)))
    return report.counts


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    sites, failed = Counter(), []
    for seed in range(first, first + count):
        try:
            sites += check_block(seed)
        except Exception as error:
            print(f"seed {seed}: {error!r}", flush=True)
            failed.append(seed)
    print(f"{count - len(failed)} of {count} agree, with {dict(sites)}")
    sys.exit(bool(failed))
