"""Programs that alias and mutate, compiled by real Inductor.

Their inputs share storage, in-place ops write to results and their views, graphs break, and the
results of one graph are the weights of the next. On a GPU the host runs ahead of the kernels.
`python -m tests.patterns.random_programs FIRST COUNT` checks the programs of so many seeds.
"""

import math
import random
import sys
from collections import Counter

import torch
import torch.nn.functional as F

import fusion_passes
from fusion_passes.testing import assert_accurate
from tests.harness import DEVICE
from tests.patterns.mutations import flip_, negate_
from tests.patterns.spellings import norm, rope, rope_interleaved

HIDDEN, HEAD, SLOTS, DRAWS = 64, 16, 6, 6
VIEWS = [
    lambda x: x,
    lambda x: x,
    lambda x: x[..., 4:12],
    lambda x: x[..., 1::2],
    lambda x: x[-1:],
    lambda x: x.transpose(0, -1),
    lambda x: x.unflatten(-1, (2, -1)),
    lambda x: x.chunk(2, -1)[1],
]
MUTATIONS = [
    flip_,
    flip_,
    lambda a, b: (a.mul_(-0.5), b.add_(0.25)),
    lambda a, b: (a[..., :1].zero_(), b.copy_(b.roll(1, -1))),
    lambda a, b: (negate_(a), negate_(b)),
]


class Program:
    """Graphs of steps. A step takes activations `[tokens, HIDDEN]`, the inputs and the results."""

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.dtype = rng.choice((torch.bfloat16, torch.float16))
        self.tokens = rng.choice((1, 1, 1, 2, 3))
        self.version_2 = rng.random() < 0.7
        self.dynamic = rng.random() < 0.1
        self.storages, self.inputs = [], []
        self.x = self.new(self.tokens, HIDDEN)[0]
        kinds = [self.siblings, self.gated, self.attention, self.latent, self.residual]
        self.graphs = []
        for _ in range(rng.choice((1, 1, 2, 2, 3))):
            steps = [rng.choice(kinds)() for _ in range(rng.choice((1, 1, 2)))]
            if self.graphs and rng.random() < 0.7:
                make, use = self.made_weight()
                self.graphs[-1].append(make)
                steps.insert(0, use)
            self.graphs.append(steps)

    def new(self, *shape, count=1, scale=1.0, mean=0.0, weight=False):
        """The places of new inputs, which may be parts of one tensor."""
        sharing = self.rng.choice(("apart", "apart", "stacked", "side by side"))
        is_parameter, first = weight and self.rng.random() < 0.6, len(self.inputs)
        for index in range(count):
            if index == 0 or sharing == "apart":
                parts = 1 if sharing == "apart" else count + 1
                self.storages.append((math.prod(shape) * parts, scale, mean))
            self.inputs.append(
                (len(self.storages) - 1, sharing, count - index, shape, is_parameter)
            )
        return range(first, first + count)

    def matrices(self, rows, count=1):
        return self.new(rows, HIDDEN, count=count, scale=HIDDEN**-0.5, weight=True)

    def gain(self, width=HIDDEN):
        return self.new(width, scale=0.3, mean=1.0, weight=True)[0]

    def meddling(self, count):
        """What happens to `count` results: two may be written to, and some are returned."""
        rng = self.rng
        mutate = rng.choice(MUTATIONS) if rng.random() < 0.7 else None
        (i, j), views = rng.sample(range(count), 2), rng.choices(VIEWS, k=2)
        scaled = rng.random() < 0.2
        returned = [index for index in range(count) if rng.random() < 0.2]

        def meddle(results, *tensors):
            tensors = [x * 1.5 for x in tensors] if scaled else tensors
            if mutate:
                mutate(views[0](tensors[i]), views[1](tensors[j]))
            results.extend(tensors[index] for index in returned)
            return tensors

        return meddle

    def siblings(self):
        weights, gain, meddle = self.matrices(HIDDEN, 3), self.gain(), self.meddling(3)

        def step(x, given, results):
            y = norm(x, given[gain])
            a, b, c = meddle(results, *[F.linear(y, given[each]) for each in weights])
            return (a + b - c) / 2

        return step

    def gated(self):
        (gate, up, down), gain, meddle = self.matrices(HIDDEN, 3), self.gain(), self.meddling(2)

        def step(x, given, results):
            y = norm(x, given[gain])
            inner = F.silu(F.linear(y, given[gate])) * F.linear(y, given[up])
            x, out = meddle(results, x + 0.5, F.linear(inner, given[down]))
            return x + out

        return step

    def residual(self):
        (added,), (weight,) = self.new(self.tokens, HIDDEN), self.matrices(HIDDEN)
        gain, meddle, in_place = self.gain(), self.meddling(2), self.rng.random() < 0.5

        def step(x, given, results):
            total = given[added].add_(x) if in_place else given[added] + x
            total, out = meddle(results, total, F.linear(norm(total, given[gain]), given[weight]))
            return (total + out) / 2

        return step

    def cache_write(self):
        start = self.rng.randrange(SLOTS - self.tokens + 1)
        by_slice = self.rng.random() < 0.3

        def write(cache, x):
            end = start + self.tokens
            cache[
                :, :, slice(start, end) if by_slice else torch.arange(start, end, device=DEVICE)
            ] = x

        return write

    def attention(self):
        (wq,), (wk, wv) = self.matrices(HIDDEN), self.matrices(2 * HEAD, 2)
        caches, angles = self.new(1, 2, SLOTS, HEAD, count=2), self.new(self.tokens, HEAD, count=2)
        turn, write = self.rng.choice((rope, rope_interleaved)), self.cache_write()
        before, after = self.meddling(3), self.meddling(3)
        early, late = (self.rng.random() < 0.3 for _ in range(2))

        def step(x, given, results):
            qkv = [F.linear(x, given[w]).view(1, self.tokens, -1, HEAD) for w in (wq, wk, wv)]
            q, k, v = (each.transpose(1, 2) for each in (before(results, *qkv) if early else qkv))
            cos, sin = (given[each].tanh() for each in angles)
            q, k = turn(q, cos, sin), turn(k, cos, sin)
            keys, values = (given[each] for each in caches)
            write(keys, k), write(values, v)
            if late:
                q, k, v = after(results, q, k, v)
            out = F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)
            return x + out.transpose(1, 2).reshape(x.shape)

        return step

    def latent(self):
        (wq,), (down,) = self.matrices(HIDDEN), self.matrices(2 * HEAD)
        caches, angles = (
            self.new(1, 1, SLOTS, HEAD, count=2),
            self.new(self.tokens, 1, HEAD, count=2),
        )
        gain, write, meddle = self.gain(HEAD), self.cache_write(), self.meddling(3)

        def step(x, given, results):
            q = F.linear(x, given[wq]).view(self.tokens, 2, 2 * HEAD)
            latent, k = F.linear(x, given[down]).split(HEAD, -1)
            cos, sin = (given[each].tanh() for each in angles)
            q = torch.cat((q[..., :HEAD], rope(q[..., HEAD:], cos, sin)), -1)
            latent, k = norm(latent, given[gain]), rope(k[:, None], cos, sin)
            write(given[caches[0]], latent[None, None])
            write(given[caches[1]], k.transpose(0, 1)[None])
            q, latent, k = meddle(results, q, latent, k)
            return (x + q.flatten(1) + torch.cat((latent, k[:, 0]), 1).repeat(1, 2)) / 2

        return step

    def made_weight(self):
        """The last step of one graph, and the first of the next."""
        (maker,), rows = self.matrices(HIDDEN * HIDDEN), self.rng.choice((HIDDEN, 2 * HIDDEN))

        def make(x, given, results):
            results.append(F.linear(x[:1], given[maker]).view(HIDDEN, HIDDEN))
            return x

        def use(x, given, results):
            weight = results[-1]
            return F.linear(norm(x, weight[0]) if rows == HIDDEN else x, weight) / 8

        return make, use

    def draw(self, dtype, seed):
        """The storages, and the inputs that lie in them."""
        torch.manual_seed(seed)
        storages = [
            (mean + scale * torch.randn(size, device=DEVICE)).to(self.dtype).to(dtype)
            for size, scale, mean in self.storages
        ]
        given = []
        for storage, sharing, place, shape, is_parameter in self.inputs:
            whole = storages[storage]
            if sharing == "side by side":
                x = whole.view(*shape[:-1], -1, shape[-1])[..., place, :]
            else:
                x = whole.view(-1, *shape)[place if sharing == "stacked" else 0]
            given.append(torch.nn.Parameter(x, requires_grad=False) if is_parameter else x.detach())
        return storages, given

    def graph(self, index, x, given, results):
        for step in self.graphs[index] if index < len(self.graphs) else ():
            x = step(x, given, results)
        return x

    def __call__(self, given):
        results = []
        x = self.graph(0, given[self.x], given, results)
        torch._dynamo.graph_break()
        x = self.graph(1, x, given, results)
        torch._dynamo.graph_break()
        return [self.graph(2, x, given, results), *results]

    def run(self, function, dtype):
        """For each result and each storage, its values in all draws."""
        draws = []
        for seed in range(DRAWS):
            storages, given = self.draw(dtype, seed)
            if DEVICE == "cuda" and function is not self:
                torch.cuda._sleep(20_000_000)
            draws.append([*function(given), *storages])
        return [torch.stack(each) for each in zip(*draws, strict=True)]


@torch.no_grad()
def check_program(seed, backend=None):
    program, backend = Program(seed), backend or fusion_passes.backend(force=True, strict=True)
    torch.compiler.reset()
    options = {"enable_auto_functionalized_v2": program.version_2, "force_disable_caches": True}
    with torch._inductor.config.patch(options):
        compiled = torch.compile(program.__call__, backend=backend, dynamic=program.dynamic)
        fused = program.run(compiled, program.dtype)
    sides = fused, program.run(program, program.dtype), program.run(program, torch.float64)
    for each in zip(*sides, strict=True):
        assert_accurate(*each)
    return backend.report.counts if backend != "inductor" else Counter()


def fails_without_us(seed):
    try:
        check_program(seed, "inductor")
    except Exception:
        return True
    return False


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    sites, failed, theirs = Counter(), [], []
    for seed in range(first, first + count):
        try:
            sites += check_program(seed)
        except Exception as error:
            (theirs if fails_without_us(seed) else failed).append(seed)
            print(f"seed {seed}: {error!r}"[:400], flush=True)
    print(f"{count - len(failed) - len(theirs)} of {count} agree, with {dict(sites)}")
    print(f"fail with our passes alone: {failed}; under plain Inductor too: {theirs}")
    sys.exit(bool(failed))
