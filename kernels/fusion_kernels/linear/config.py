"""Launch settings for `fused_linear`: a pure function of the problem and the card."""

import functools
import json
from dataclasses import asdict, dataclass
from importlib import resources
from typing import Any

from fusion_kernels.hardware import Card
from fusion_kernels.launch import next_power_of_2

TABLE_VERSION = 1
TOKEN_BUCKETS = (1, 16, 32, 64)
MAX_TOKENS = TOKEN_BUCKETS[-1]


@dataclass(frozen=True)
class Problem:
    """What launch settings depend on."""

    tokens: int
    """The smallest of `TOKEN_BUCKETS` that holds the call's tokens."""
    n: int
    """Output columns, over all sibling weights and after the gate."""
    k: int
    gated: bool
    norm: bool


@dataclass(frozen=True)
class LinearConfig:
    kernel: str
    """`gemv` (multiply-add, one token), `gemm` (tensor cores) or `cublas`."""
    block_n: int = 0
    block_k: int = 0
    num_warps: int = 4
    num_stages: int = 1
    """Tiles of K in flight. `gemv` loads this many before it waits for its input."""
    slices: int = 1
    """Tiles of K that the warps of one `gemm` program take side by side."""
    splits: int = 1
    """`gemm` programs that share K. A second kernel adds their sums, in a fixed order."""
    prefetch: int = 0
    """Columns of its weight rows that a program pulls into L2 before it waits for its input."""
    inline_norm: bool = False
    """Whether `gemm` applies the norm itself. Otherwise a kernel before it does."""
    early_start: bool = False
    """Whether the next kernel may start before this one has its input, rather than after."""


CUBLAS = LinearConfig("cublas")


def bucket(tokens: int) -> int:
    return next((size for size in TOKEN_BUCKETS if tokens <= size), tokens)


def linear_config(problem: Problem, card: Card) -> LinearConfig:
    if problem.tokens > MAX_TOKENS:
        return CUBLAS
    if card.arch == "cpu":
        return _interpreter_config(problem)
    return table(card.arch).get(problem) or _safe_config(problem, card)


def _safe_config(problem: Problem, card: Card) -> LinearConfig:
    """For a problem that nobody has timed. Unaligned rows cannot be read at full speed."""
    if problem.tokens > 1 or problem.k % 8 or not card.capability:
        return CUBLAS
    block_k = min(next_power_of_2(problem.k), 1024)
    return LinearConfig("gemv", 2 if problem.gated else 4, block_k, early_start=True)


def _interpreter_config(problem: Problem) -> LinearConfig:
    """Few, large programs: the interpreter's cost is per operation, not per element."""
    block_n, block_k = (min(max(next_power_of_2(size), 16), 256) for size in (problem.n, problem.k))
    kernel = "gemv" if problem.tokens == 1 else "gemm"
    return LinearConfig(kernel, block_n, block_k, inline_norm=problem.tokens <= 16)


@functools.cache
def table(arch: str) -> dict[Problem, LinearConfig]:
    """The settings that `tools/tune.py` found for an architecture."""
    file = resources.files("fusion_kernels") / "tables" / f"{arch}.json"
    return parse_table(file.read_text("utf-8")) if file.is_file() else {}


def parse_table(text: str) -> dict[Problem, LinearConfig]:
    stored = json.loads(text)
    if stored["version"] != TABLE_VERSION:
        raise ValueError(f"cannot read version {stored['version']} of the launch table format")
    return {Problem(**row["problem"]): LinearConfig(**row["config"]) for row in stored["entries"]}


def format_table(entries: dict[Problem, LinearConfig], card_name: str) -> str:
    """JSON with one entry a line, in a fixed order, so that a retune gives a readable diff."""
    rows: list[dict[str, Any]] = [
        {"problem": asdict(problem), "config": asdict(entries[problem])}
        for problem in sorted(entries, key=lambda p: (p.k, p.n, p.gated, p.norm, p.tokens))
    ]
    header = json.dumps({"version": TABLE_VERSION, "card": card_name})[:-1]
    return header + ', "entries": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]}\n"
