"""Cutting and drawing from [rows, vocabulary] float32 scores, without sorting them.

This is plain PyTorch with fixed shapes and no branch on a value, so that it compiles into the step.
"""

import torch
from torch import Tensor

_DIGIT_BITS = 4
_LOW_WORD = 2**32 - 1
_MAGNITUDE, _INFINITY_BITS = 0x7FFFFFFF, 0x7F800000


def _keys(scores: Tensor) -> Tensor:
    """int32 values in the order of the scores."""
    bits = scores.view(torch.int32)
    return torch.where(bits < 0, -(bits & _MAGNITUDE), bits)


def first_largest(scores: Tensor) -> Tensor:
    """`argmax`, as a plain maximum. Inductor would give a whole row's `argmax` to one block."""
    keys = _keys(scores).masked_fill(scores.isnan(), _MAGNITUDE).long()
    tokens = torch.arange(scores.shape[-1], device=scores.device)
    return -((keys << 32) - tokens).amax(-1) & _LOW_WORD


def threshold(scores: Tensor, weights: Tensor, budget: Tensor) -> Tensor:
    """The largest score at which the weights of it and of all above it reach `budget`.

    Each round is one pass over the row, and settles four bits of the result.
    """
    keys = _keys(scores)[:, None]
    digits = torch.arange(1, 2**_DIGIT_BITS, device=scores.device)
    found = digits.new_full((len(scores), 1), -(2**31))
    for shift in reversed(range(0, 32, _DIGIT_BITS)):
        trials = (found + digits * 2**shift).int()
        reached = torch.where(keys >= trials[..., None], weights[:, None], 0).sum(-1) >= budget
        found = found + reached.sum(-1, keepdim=True) * 2**shift
    magnitude = found.abs().clamp(max=_INFINITY_BITS).int().view(torch.float32)
    return torch.where(found < 0, -magnitude, magnitude)


def cut(
    scores: Tensor, top_k: Tensor | None, top_p: Tensor | None, min_p: Tensor, candidates: int = 0
) -> Tensor:
    """`scores` with -inf for what top-k, then top-p, then min-p remove.

    `candidates` is at least `top_k`: only so many scores are put in order. With 0 there is a search
    instead. Top-k keeps all that tie with its last. Of those that tie where top-p ends, the highest
    token ids stay, as in transformers where its sort is stable.
    """
    peak = scores.amax(-1, keepdim=True)
    best = None
    if top_k is not None:
        if candidates:
            best = scores.topk(candidates).values
            least = best.gather(1, (top_k - 1).expand(len(scores), 1))
        else:
            least = threshold(scores, torch.ones_like(scores), top_k)
        scores = scores.masked_fill(scores < least, -torch.inf)
    weights = (scores - peak).exp()
    if top_p is not None:
        budget = (top_p * weights.sum(-1, keepdim=True)).clamp(min=1)  # The peak weighs 1.
        if best is None:
            edge = threshold(scores, weights, budget)
        else:
            before = torch.nn.functional.pad((best - peak).exp().cumsum(-1), (1, 0))[:, :-1]
            is_needed = (before < budget) & (best >= least)
            edge = torch.where(is_needed, best, peak).amin(-1, keepdim=True)
        above, is_tied = torch.where(scores > edge, weights, 0), scores == edge
        room = ((budget - above.sum(-1, keepdim=True)) / (edge - peak).exp()).clamp(min=1)
        later = is_tied.sum(-1, keepdim=True) - is_tied.cumsum(-1)
        scores = scores.masked_fill((scores < edge) | (is_tied & (later >= room)), -torch.inf)
    return scores.masked_fill(weights < min_p, -torch.inf)


def draw(scores: Tensor, seeds: Tensor, step: Tensor) -> Tensor:
    """A token for each row, by the softmax of `scores`: the first to arrive in a race.

    The waiting times are a hash of the row's two 32-bit `seeds`, the step and the token. So the
    result does not depend on how often the step was warmed up, captured or run past the end.
    """
    first, second = _mix((seeds + step) & _LOW_WORD).split(1, dim=1)
    tokens = torch.arange(scores.shape[-1], device=scores.device)
    bits = _mix(_mix((tokens + first) & _LOW_WORD) ^ second)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return first_largest(scores - (-(-uniform).log1p()).log())


def _mix(word: Tensor) -> Tensor:
    """A permutation of 32-bit words. They are held in int64, where no product overflows."""
    for _ in range(2):
        word = ((word ^ (word >> 16)) * 0x45D9F3B) & _LOW_WORD
    return word ^ (word >> 16)
