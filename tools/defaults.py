"""`python -m tools.defaults`: rewrite the tables of docs/defaults.md by asking `cards/`.

A new finding gets rows by itself: one for a usual problem, and one for each fact that changes the
answer. `_NAMES` and `_SIZES` can then say it better.
"""

import bisect
from collections.abc import Callable, Iterator
from itertools import groupby, pairwise
from typing import Any

import torch

from fusion_kernels.cards.card import MEASURED, Card
from fusion_kernels.cards.names import PRODUCTS
from fusion_kernels.cards.problem import Baseline, Count, Problem
from fusion_kernels.linear.config import CUBLAS, LinearSizes, bucket, linear_config
from fusion_kernels.moe.config import ExpertsSizes, unsorted_tokens
from tools.pages import ROOT, fill, markdown

PAGE = ROOT / "docs/defaults.md"
Facts = dict[str, Any]
"""Fields of `Problem`. One that is callable takes the card and the token count."""

_DTYPES = torch.bfloat16, torch.float16, torch.float32
_PROBES = [2**power for power in range(17)]
_USUAL_WIDTHS = (4096, 4096), (128, 128), (128,), (512, 64)
_BASELINES = {
    Baseline.INDUCTOR: "Inductor",
    Baseline.CUTLASS: "CUTLASS",
    Baseline.TINYGEMM: "`_weight_int4pack_mm`",
    Baseline.SDPA: "SDPA",
    Baseline.FLASH_ATTENTION: "FlashAttention-3, FlashMLA",
    Baseline.VLLM_LAYER: "vLLM's layer",
    Baseline.VLLM_OP: "vLLM's op, as an override",
}
_NAMES = {
    "any_rewrite": "Any op without a row: RoPE, cache writes, routing, a lightning step",
    "add_rms_norm": "`add_rms_norm` alone",
    "gated_activation": "`gated_activation` alone",
    "quantize": "`norm_quant` and `activation_quant` alone",
    "few_tokens": "The linear kernel for few tokens",
    "linear_layer_norm": "A LayerNorm inside a linear op",
    "linear_input_norm": "a norm before its add",
    "linear_activation": "an activation with no gate",
    "linear_scale": "a constant factor",
    "four_bit_matmul": "`quant_matmul` on 4-bit weights",
    "traced_layers": "Tracing the layers of a model that vLLM does not compile",
    "skinny_linear": "A linear layer that vLLM has tuned on Blackwell",
    "attention": "`attention`, by query rows",
    "paged_attention": "`paged_attention`, by query rows",
    "mla_decode": "`mla_decode`, by query rows",
    "moe_align": "`moe_align`, by choices",
}
_FACTS: dict[str, Facts] = {
    "in CUDA graphs": {"captured": True},
    "beside a kernel of ours": {"chained": True},
    "with FP8 storage": {"fp8": True},
    "with FP4 weights": {"scales": "float4_e2m1"},
    "with groups under 128": {"scales": "narrow groups"},
    "with block scales": {"scales": "blocks"},
    "a bare FP8 product with scales per tensor": {"scales": "tensor"},
    "with `repeat_kv`": {"repeats_kv": True},
    "with a boolean mask": {"mask": torch.bool},
    "with an additive mask": {"mask": torch.bfloat16},
    "with an additive mask and `repeat_kv`": {"mask": torch.bfloat16, "repeats_kv": True},
    "a head's channels not side by side": {"strided": True},
}


def _has_kernel(card: Card, tokens: int) -> bool:
    sizes = LinearSizes(bucket(tokens), 4000, 4000, False, True)
    return linear_config(sizes, card, tokens) != CUBLAS


_EXPERTS = {"unsorted_tokens": unsorted_tokens(ExpertsSizes(1, 8, 128, 2048, 768, 1, True))}
_SIZES: dict[str, dict[str, Facts]] = {
    "fused_linear": {
        "4000 x 4000 weights": {"has_kernel": _has_kernel},
        "a shape with a kernel in the card's launch table": {},
    },
    "attention": {"heads of 64 to 512, in steps of 16": {"widths": (128, 128)}},
    "paged_attention": {
        "heads of 128": {"widths": (128,)},
        "heads of 256": {"widths": (256,)},
        "heads of 128, above 64 requests x KV heads": {"widths": (128,), "heads": 65},
        "heads of 256, 65 to 132 requests x KV heads": {"widths": (256,), "heads": 65},
        "heads of 64, above 64 requests x KV heads": {"widths": (64,), "heads": 65},
    },
    "mla_attention": {"a latent of 512 with 64 rotated channels": {"widths": (512, 64)}},
    "mla_decode": {
        "a latent of 512 with 64 rotated channels": {"widths": (512, 64)},
        "above 2 requests, in CUDA graphs": {"widths": (512, 64), "heads": 3, "captured": True},
        "above 48 requests": {"widths": (512, 64), "heads": 49},
    },
    "lightning_attention": {"heads of 128": {"widths": (128,)}},
    "gated_recurrence": {"states of 128 by 64 to 128": {"widths": (128, 128)}},
    "moe_experts": {"8 of 128 experts": _EXPERTS},
    "four_bit_experts": {
        "8 of 128 experts, 768 wide": {**_EXPERTS, "widths": (2048, 768)},
        "4 of 32 experts": {"unsorted_tokens": 4},
        "4 of 32 experts, in MXFP4": {"unsorted_tokens": 4, "scales": "mxfp4"},
        "2 of 8 experts, in NVFP4": {"unsorted_tokens": 2, "scales": "nvfp4"},
    },
}
"""The first is the usual problem of its op."""


def _counts(pays: Callable[[int], bool]) -> str:
    """The token counts at which it pays, in words."""
    starts = [1]
    for low, high in pairwise(_PROBES):
        if (answer := pays(high)) != pays(low):
            starts.append(bisect.bisect(range(high), False, low, key=lambda n: pays(n) == answer))
    spans = []
    for start, end in zip(starts, [*starts[1:], None], strict=True):
        if pays(start) and end is None:
            spans.append("any" if start == 1 else f"above {start - 1}")
        elif pays(start) and end is not None:
            spans.append(str(start) if end == start + 1 else f"{start} to {end - 1}")
    return " and ".join(spans)


def _cell(card: Card, op: str, against: Baseline, facts: Facts) -> str:
    def counts(dtype: torch.dtype) -> str:
        def pays(tokens: int) -> bool:
            known = {k: x(card, tokens) if callable(x) else x for k, x in facts.items()}
            return not card.loses(op, Problem(Count(tokens), dtype, **known), against=against)

        return _counts(pays)

    by_answer: dict[str, list[str]] = {}
    for dtype in _DTYPES:
        by_answer.setdefault(counts(dtype), []).append(str(dtype).removeprefix("torch."))
    parts = []
    for answer, dtypes in by_answer.items():
        named = "16 bits" if dtypes == ["bfloat16", "float16"] else ", ".join(dtypes)
        parts += [answer + f", in {named}" * (len(by_answer) > 1)] * bool(answer)
    return "; ".join(parts) or "off"


def _usual_widths(op: str, against: Baseline) -> tuple[int, ...]:
    """The first for which the op ever pays."""
    for widths in _USUAL_WIDTHS:
        try:
            if any(_cell(Card(x), op, against, {"widths": widths}) != "off" for x in MEASURED):
                return widths
        except ValueError:  # The finding takes another number of widths.
            continue
    return _USUAL_WIDTHS[0]


def _rows(cards: list[Card]) -> Iterator[tuple[str, str, tuple[tuple[str, ...], ...]]]:
    """An op, its baseline, and for each case its words and each card's answer."""
    for op, against in dict.fromkeys(key for each in MEASURED.values() for key in each.findings):
        is_override = against is Baseline.VLLM_OP
        sizes = {"": {}} if is_override else _SIZES.get(op, {"": {}})
        usual = {"widths": _usual_widths(op, against), **next(iter(sizes.values()))}
        cases = [(words, {"widths": usual["widths"], **facts}) for words, facts in sizes.items()]
        cases += [(words, usual | facts) for words, facts in _FACTS.items()]
        answers = [(w, *(_cell(card, op, against, facts) for card in cards)) for w, facts in cases]
        kept = answers[: len(sizes)]
        for words, *cells in answers[len(sizes) :]:
            # Without a row of its own, a case would be read as the row that its words begin with.
            nearest = next((x for x in kept[len(sizes) :] if words.startswith(x[0])), kept[0])
            kept += [(words, *cells)] * (tuple(cells) != nearest[1:])
        name = f"`{op}`" if is_override else _NAMES.get(op, f"`{op}`")
        yield name, _BASELINES.get(against, against.value), tuple(kept)


def tables() -> dict[str, Iterator[str]]:
    cards = [Card(arch) for arch in PRODUCTS]
    rows = []
    for (baseline, cases), alike in groupby(_rows(cards), lambda row: row[1:]):
        names = [", ".join(name for name, _, _ in alike), baseline]
        rows += [[*(["", ""] if i else names), *case] for i, case in enumerate(cases)]
    # Cards with the same answers share a column, and those on which nothing pays have none.
    columns: dict[tuple[str, ...], list[str]] = {}
    for card, answers in zip(cards, zip(*(row[3:] for row in rows), strict=True), strict=True):
        columns.setdefault(answers, []).append(card.arch)
    without = columns.pop(("off",) * len(rows), [])
    header = ["Op", "Instead of", "Case", *map(", ".join, columns.values())]
    body = [[*row[:3], *(column[i] for column in columns)] for i, row in enumerate(rows)]

    def basis(card: Card) -> str:
        if card.arch in without:
            return "Nothing is on"
        return "Timed" if card.is_measured else "Not timed: gets what saves launches or traffic"

    products = [[x.arch, ", ".join(PRODUCTS[x.arch]), basis(x)] for x in cards]
    return {
        "cards": markdown(["Architecture", "Cards", "Defaults"], products),
        "defaults": markdown(header, body),
    }


def render(page: str) -> str:
    return fill(page, tables().__getitem__)


if __name__ == "__main__":
    PAGE.write_text(render(PAGE.read_text()))
