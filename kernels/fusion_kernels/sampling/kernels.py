"""The kernels of `fusion.sample`. A program takes one block of one row of logits.

Where top-k and top-p end is found a digit at a time, from the top bits of the scores down. Each
digit is a launch, whose programs first settle the digit before it from the sums that all of them
left. Nothing is sorted and no sum is atomic, so the result is the same in every run.
"""

import triton
import triton.language as tl

from fusion_kernels.runtime.device_functions import (
    INTERPRETED,
    exact_float,
    order_of,
    start_successor,
    wait_for_inputs,
)

UNDRAWABLE = tl.constexpr("cannot sample: a row of scores has NaN, +inf or only -inf")
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _setting(values: tl.tensor, place: tl.tensor) -> tl.tensor:
    return tl.load(values + place).to(tl.float32)


@triton.jit
def _keys(scores: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Integers of `BITS` bits in the order of the scores. One that drops a set bit is made odd."""
    order = order_of(scores)
    return (order >> (32 - BITS)) | ((order & ((1 << (32 - BITS)) - 1)) != 0).to(tl.int32)


@triton.jit
def _settle(
    record: tl.tensor, block: tl.tensor, share: tl.tensor, BLOCKS: tl.constexpr, DIGIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Choose a digit from a launch's `record`: each block's sums, largest digit first, and a state.

    Returns the key so far, how much of the sum is still wanted among the scores that have this key,
    and their sum in later blocks. A `share` from 0 up sets what is wanted as a share of the whole.
    """
    BINS: tl.constexpr = 1 << DIGIT
    bins, blocks = tl.arange(0, BINS), tl.arange(0, triton.next_power_of_2(BLOCKS))[:, None]
    parts = tl.load(record + blocks * BINS + bins[None, :], blocks < BLOCKS, 0.0)
    highest = tl.load(record + BLOCKS * BINS).to(tl.int32, bitcast=True)
    wanted = tl.load(record + BLOCKS * BINS + 1)
    sums = tl.sum(parts, 0)
    if share is not None:
        wanted = tl.where(share >= 0, tl.maximum(share * tl.sum(sums), 1.0), wanted)
    above = tl.cumsum(sums) - sums
    chosen = tl.max(tl.where((sums > 0) & (above < wanted), bins, 0))
    wanted -= tl.sum(tl.where(bins == chosen, above, 0.0))
    later = tl.sum(tl.where((bins[None, :] == chosen) & (blocks > block), parts, 0.0))
    return highest - chosen, wanted, later


@triton.jit
def _search(
    records: tl.tensor,
    place: tl.tensor,
    block: tl.tensor,
    keys: tl.tensor,
    weights: tl.tensor,
    goal: tl.tensor,
    BITS: tl.constexpr,
    BLOCKS: tl.constexpr,
    DIGIT: tl.constexpr,
) -> None:
    """Sum by the digit at `place`. `goal` is a share of the `weights`, or without them a count."""
    BINS: tl.constexpr = 1 << DIGIT
    TOP: tl.constexpr = (BITS - 1) // DIGIT
    record, bins = records + place * (BLOCKS + 1) * BINS, tl.arange(0, BINS)
    highest, wanted = tl.full((), (1 << (BITS - 1 - TOP * DIGIT)) - 1, tl.int32), goal
    if place < TOP:
        before = record + (BLOCKS + 1) * BINS
        if weights is None:
            found, wanted, _ = _settle(before, block, None, BLOCKS, DIGIT)
        else:
            share = tl.where(place == TOP - 1, goal, -1.0)
            found, wanted, _ = _settle(before, block, share, BLOCKS, DIGIT)
        highest = found * BINS + (BINS - 1)
    digits = highest - (keys >> (place * DIGIT))
    if weights is None:
        sums = tl.histogram(digits, BINS, (digits >= 0) & (digits < BINS)).to(tl.float32)
    else:
        sums = tl.sum(tl.where(digits[None, :] == bins[:, None], weights[None, :], 0.0), 1)
    tl.store(record + block * BINS + bins, sums)
    tl.store(record + BLOCKS * BINS, highest.to(tl.float32, bitcast=True), block == 0)
    tl.store(record + BLOCKS * BINS + 1, wanted, block == 0)


@triton.jit
def _mix(word: tl.tensor) -> tl.tensor:
    word = (word ^ (word >> 16)) * 0x45D9F3B
    word = (word ^ (word >> 16)) * 0x45D9F3B
    return word ^ (word >> 16)


@triton.jit
def _waiting_times(first: tl.tensor, second: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    first, second = _mix(first.to(tl.uint32)), _mix(second.to(tl.uint32))
    bits = _mix(_mix(tokens.to(tl.uint32) + first) ^ second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))  # 1 - u would round a small u away.
    return tl.where(u < 1 / 32, series, -tl.log(1 - u))


@triton.jit(do_not_specialize=["place"])
def block_kernel(
    logits: tl.tensor,
    noise: tl.tensor,
    seeds: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    seen: tl.tensor,
    penalty: tl.tensor,
    earliest: tl.tensor,
    step: tl.tensor,
    peaks: tl.tensor,
    counts: tl.tensor,
    masses: tl.tensor,
    best: tl.tensor,
    valid: tl.tensor,
    strides: tl.tuple,
    setting_strides: tl.tuple,
    place: tl.tensor,
    STAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    BLOCK: tl.constexpr,
    COUNT_DIGIT: tl.constexpr,
    MASS_DIGIT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The stages are `peak` or `count` (for top-k), then `weigh` (for top-p), then `race`.

    `strides` holds two each for the logits, noise, seeds, seen and earliest; `setting_strides` one
    each for the temperature, top-k, top-p, min-p and penalty. `BITS` tell any two scores apart.
    """
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row, block = (tl.program_id(0) // BLOCKS).to(tl.int64), tl.program_id(0) % BLOCKS
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    column, live = tokens.to(tl.int64), tokens < WIDTH
    start_successor(PDL)
    wait_for_inputs(PDL)
    x = exact_float(tl.load(logits + row * strides[0] + column * strides[1], live, 0.0))
    now = 0 if step is None else tl.load(step)
    if seen is not None:
        factor = _setting(penalty, row * setting_strides[4])
        is_seen = tl.load(seen + row * strides[6] + column * strides[7], live, 0) != 0
        x = tl.where(is_seen, tl.where(x < 0, x * factor, tl.div_rn(x, factor)), x)
    if earliest is not None:
        first_step = tl.load(earliest + row * strides[8] + column * strides[9], live, 0)
        x = tl.where(now < first_step, -_INFINITY, x)
    scale = 1.0
    if temperature is not None:
        scale = 1 / _setting(temperature, row * setting_strides[0])
        x, scale = tl.where(scale < 0, -x, x), tl.abs(scale)
    x = tl.where(live, x, -_INFINITY)
    keys = _keys(x, BITS)
    if top_k is not None:
        counts += row * ((BITS - 1) // COUNT_DIGIT + 1) * ((BLOCKS + 1) << COUNT_DIGIT)

    is_valid = tl.full((), 1, tl.int1)
    if STAGE == "peak" or STAGE == "count":
        if STAGE == "count":
            wanted = tl.maximum(_setting(top_k, row * setting_strides[1]), 1.0)
            _search(counts, place, block, keys, None, wanted, BITS, BLOCKS, COUNT_DIGIT)
        if place == 0:
            tl.store(peaks + row * BLOCKS + block, tl.max(tl.where(x == x, x, _INFINITY)))
    elif peaks is not None:
        blocks = tl.arange(0, triton.next_power_of_2(BLOCKS))
        peak = tl.max(tl.load(peaks + row * BLOCKS + blocks, blocks < BLOCKS, -_INFINITY))
        weights = tl.exp((x - peak) * scale)
        is_valid = tl.abs(peak * scale) < _INFINITY
        # Below its first digit, top-p's search does not get as far down as top-k's end.
        if top_k is not None and (STAGE == "race" or place == (BITS - 1) // MASS_DIGIT):
            least, _, _ = _settle(counts, block, None, BLOCKS, COUNT_DIGIT)
            weights = tl.where(keys < least, 0.0, weights)
        if top_p is not None:
            masses += row * ((BITS - 1) // MASS_DIGIT + 1) * ((BLOCKS + 1) << MASS_DIGIT)
        if STAGE == "weigh":
            share = tl.maximum(_setting(top_p, row * setting_strides[2]), 0.0)
            _search(masses, place, block, keys, weights, share, BITS, BLOCKS, MASS_DIGIT)
        else:
            if top_p is not None:
                edge, room, later = _settle(masses, block, None, BLOCKS, MASS_DIGIT)
                ties = (keys == edge).to(tl.int32)
                later += (tl.sum(ties) - tl.cumsum(ties)) * weights
                weights = tl.where((keys > edge) | ((keys == edge) & (later < room)), weights, 0.0)
            if min_p is not None:
                lowest = tl.minimum(_setting(min_p, row * setting_strides[3]), 1.0)
                weights = tl.where(weights < lowest, 0.0, weights)
            if noise is None:
                seeds += row * strides[4]
                times = _waiting_times(
                    tl.load(seeds) + now, tl.load(seeds + strides[5]) + now, tokens
                )
            else:
                times = tl.load(noise + row * strides[2] + column * strides[3], live, 1.0)
            x = tl.where(live, tl.where(is_valid, weights / exact_float(times), 0.0), -_INFINITY)
    if STAGE == "race":
        tl.store(best + row * BLOCKS + block, tl.max((order_of(x).to(tl.int64) << 32) - column))
        tl.store(valid + row, is_valid, block == 0)


@triton.jit
def winner_kernel(
    best: tl.tensor, valid: tl.tensor, tokens: tl.tensor, BLOCKS: tl.constexpr, PDL: tl.constexpr
) -> None:
    """`best` holds each block's largest score in its high word, less that score's first token."""
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(BLOCKS))
    start_successor(PDL)
    wait_for_inputs(PDL)
    winner = tl.max(tl.load(best + row * BLOCKS + tl.minimum(blocks, BLOCKS - 1)))
    tl.store(tokens + row, (-winner).to(tl.int32))
    if valid is not None:
        if INTERPRETED:  # It skips `device_assert`.
            assert tl.load(valid + row), UNDRAWABLE.value
        else:
            tl.device_assert(tl.load(valid + row), UNDRAWABLE)
