"""Tune the package's own launch table on this GPU: `python -m tools.tune --seconds 300 qwen3-8b`"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch

import fusion_kernels
from fusion_kernels.cards.card import card_of
from fusion_kernels.linear import config as settings
from fusion_kernels.linear.config import TOKEN_BUCKETS, LinearSizes
from fusion_passes.tuning.search import Heads, climb
from tools import models


def chains(model: str, buckets: list[int]) -> Iterator[tuple[Heads, list[LinearSizes]]]:
    shape = models.SHAPES[model]
    heads = shape["num_attention_heads"], shape["num_key_value_heads"], shape["head_dim"]
    for tokens in buckets:
        problems = [
            LinearSizes(
                tokens, n // 2 if name == "gate_up" else n, k, name == "gate_up", norm=i % 2 == 0
            )
            for i, (name, (n, k)) in enumerate(models.linears(model).items())
        ]
        yield heads, problems[:-1]
        if tokens == 1:
            yield heads, problems[-1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=models.SHAPES)
    parser.add_argument("--tokens", nargs="+", type=int, choices=TOKEN_BUCKETS)
    parser.add_argument("--seconds", type=float, default=300, help="when to stop climbing")
    parser.add_argument("--out", type=Path, help="the table to write; by default the package's")
    options = parser.parse_args()

    arch = card_of(torch.device("cuda")).arch
    out = options.out or Path(fusion_kernels.__file__).with_name("tables") / f"{arch}.json"
    best, buckets = settings.shipped_table(arch), options.tokens or list(TOKEN_BUCKETS)
    groups = [group for model in options.models for group in chains(model, buckets)]
    for done in climb(groups, best, options.seconds):
        print(done)
        out.write_text(settings.format_table(best, torch.cuda.get_device_name()))


if __name__ == "__main__":
    main()
