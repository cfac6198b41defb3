"""Launch settings for `fused_linear`: a pure function of the sizes and the card."""

import functools
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from importlib import resources
from pathlib import Path
from typing import Any

from fusion_kernels.cards import tuning_file
from fusion_kernels.cards.card import HOPPER, Card
from fusion_kernels.cards.problem import DECODE_TOKENS, Baseline, Count, Problem
from fusion_kernels.cards.tuning_file import users_files
from fusion_kernels.cards.tuning_file import users_folder as users_folder
from fusion_kernels.cards.verdicts import Verdict
from fusion_kernels.runtime.launch import cdiv, next_power_of_2

TABLE_VERSION = 1
"""That of a file with launch settings alone, which every release can read."""
FEW_TOKENS = 16
TOKEN_BUCKETS = (1, FEW_TOKENS, 32, DECODE_TOKENS)
MAX_TOKENS = TOKEN_BUCKETS[-1]
FEW_TOKENS_BATCH = 8
"""Up to this, `few_tokens` beats `gemm`. Its verdict is the one for this batch."""
_MAX_ROW = 32768
"""`gemv` and `few_tokens` unroll their loop along a row. Longer ones have not been timed."""
_MAX_HELD = 8192
"""The longest rows that fit into the registers of an untuned `gemv` program."""
_LAYERS = range(512, 65537)
"""The rows of weights for which the rules above one token were timed: no routers, and no heads."""
_MAX_THREADS = 1024
_MAX_TILE = 2**20
"""The most values that Triton takes in one tensor."""
_MAX_UNROLLED = 1024
"""Tiles in a row of `gemv`. With more, it takes too long to compile."""


@dataclass(frozen=True)
class LinearSizes:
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
    """`gemv` (multiply-add, one token), `gemm` (tensor cores), `few_tokens` or `cublas`."""
    block_n: int = 0
    block_k: int = 0
    num_warps: int = 4
    num_stages: int = 1
    """Tiles of K in flight. `gemv` and `few_tokens` load this many before the wait."""
    slices: int = 1
    """Tiles of K that the warps of one `gemm` program, or the columns of `few_tokens`, take."""
    splits: int = 1
    """`gemm` programs that share K. A second kernel adds their sums, in a fixed order."""
    prefetch: int = 0
    """Columns of its weight rows that a program pulls into L2 before it waits for its input."""
    inline_norm: bool = False
    """Whether the kernel applies the norm itself. Otherwise a kernel before it does."""
    early_start: bool = False
    """Whether the next kernel may start before this one has its input, rather than later."""


CUBLAS = LinearConfig("cublas")


def bucket(tokens: int) -> int:
    return next((size for size in TOKEN_BUCKETS if tokens <= size), tokens)


def linear_config(sizes: LinearSizes, card: Card, tokens: int | None = None) -> LinearConfig:
    """`tokens` is the call's own count, which may be under that of its bucket."""
    if sizes.tokens > MAX_TOKENS:
        return CUBLAS
    if card.is_interpreter:
        return _interpreter_config(sizes)
    config = table(card.arch).get(sizes) or untuned_config(sizes, card)
    most = 4 if config != CUBLAS and _takes_gemm_early(sizes) else FEW_TOKENS_BATCH
    if tokens and tokens <= most and takes_few_tokens(sizes, card):
        return few_tokens_config(sizes, tokens)
    return config


def _takes_gemm_early(sizes: LinearSizes) -> bool:
    """From 5 tokens `gemm` wins on a wide model's q, k and v, and on all layers of the widest."""
    hidden = sizes.k if sizes.norm else sizes.n
    return hidden >= (2560 if sizes.norm and not sizes.gated else 7168)


def takes_few_tokens(sizes: LinearSizes, card: Card) -> bool:
    """Whether the kernel for 2 to 16 tokens can run these sizes at full speed, and pays."""
    problem = Problem(Count(FEW_TOKENS_BATCH), widths=(sizes.n, sizes.k))
    fits = sizes.tokens == FEW_TOKENS and _is_layer(sizes)
    return fits and not card.loses("few_tokens", problem, against=Baseline.CUBLAS)


def _is_layer(sizes: LinearSizes) -> bool:
    rows = sizes.n * (2 if sizes.gated else 1)
    return rows in _LAYERS and sizes.k % 16 == 0 and sizes.k <= _MAX_ROW


def few_tokens_config(sizes: LinearSizes, tokens: int = 8) -> LinearConfig:
    """A program has 64 KB of weights in flight, whatever the shape, so three share an SM.

    A norm in every program costs more than a launch, except for short rows and few tokens.
    """
    stages, spread = 4 if sizes.gated else 8, 2 if tokens <= 4 else 1
    inline = tokens <= 4 and sizes.k <= 2560
    return LinearConfig("few_tokens", 16, 64, 4, stages, spread, inline_norm=inline)


def gemm_config(sizes: LinearSizes, card: Card) -> LinearConfig:
    """All programs must run at once: a second wave would have too few to keep memory busy."""
    blocks = cdiv(sizes.n, 64)
    block_k = 64 if sizes.gated or blocks > card.sms else 128
    stage = 2 * block_k * (64 * (2 if sizes.gated else 1) + bucket(sizes.tokens))
    stages = min((card.shared_memory // cdiv(blocks, card.sms) - 1024) // stage, 5)
    if block_k == 128:  # Two of so few programs must not fit on one SM while others are idle.
        stages = max(stages, card.shared_memory // 2 // stage + 1)
    splits = max(min(card.sms // blocks, sizes.k // (1024 if sizes.gated else 512), 8), 1)
    return LinearConfig("gemm", 64, block_k, 4, stages, 1, splits, 512) if stages > 2 else CUBLAS


def columns_config(sizes: LinearSizes, card: Card) -> LinearConfig:
    """For weights whose columns are dense: the transpose of `[inputs, outputs]`, as in GPT-2."""
    if sizes.tokens == 1 and card.is_interpreter:
        return _interpreter_config(sizes)
    # A program reads 16 bytes of each line, which beats cuBLAS only on small layers.
    is_small = sizes.n % 8 == 0 and sizes.n <= 1024 and sizes.k <= 3072 and not sizes.gated
    if sizes.tokens > 1 or not card.is_measured or not is_small:
        return CUBLAS
    block_k = min(next_power_of_2(sizes.k), 1024)
    return LinearConfig("gemv", 8, block_k, num_warps=8, num_stages=2, early_start=True)


def untuned_config(sizes: LinearSizes, card: Card) -> LinearConfig:
    """For sizes that no table has. Unaligned rows cannot be read at full speed."""
    is_timed = card.is_measured and card.has_large_tiles
    if 1 < sizes.tokens <= MAX_TOKENS and is_timed and _is_layer(sizes):
        config = gemm_config(sizes, card)
        return CUBLAS if _is_too_thin(config, sizes, card) else config
    if sizes.tokens > 1 or sizes.k % 8 or sizes.k > _MAX_ROW or not card.capability:
        return CUBLAS
    if sizes.k < 2048 and sizes.n > 32768:  # A narrow model's head: 0.93x at 151936 x 896.
        return CUBLAS
    rows, block_k = 2 if sizes.gated else 4, min(next_power_of_2(sizes.k), 1024)
    if sizes.k > _MAX_HELD:
        if sizes.norm or sizes.gated:
            return CUBLAS
        return LinearConfig("gemv", rows, block_k, num_stages=2, prefetch=2048, early_start=True)
    # A program that also norms its input keeps up with memory only if it holds its whole rows.
    tiles = cdiv(sizes.k, block_k)
    held = tiles if sizes.norm else min(tiles, 4)
    return LinearConfig("gemv", rows, block_k, num_stages=held, prefetch=4096, early_start=True)


def _is_too_thin(config: LinearConfig, sizes: LinearSizes, card: Card) -> bool:
    """Above 32 tokens, `gemm` loses on long rows if it leaves a quarter of the card idle."""
    programs = cdiv(sizes.n, 64) * config.splits
    return sizes.tokens > 32 and sizes.k >= 16384 and 4 * programs <= 3 * card.sms


def _interpreter_config(sizes: LinearSizes) -> LinearConfig:
    """Few, large programs: the interpreter's cost is per operation, not per element."""
    block_n, block_k = (min(max(next_power_of_2(size), 16), 256) for size in (sizes.n, sizes.k))
    kernel = "gemv" if sizes.tokens == 1 else "gemm"
    return LinearConfig(kernel, block_n, block_k, inline_norm=sizes.tokens <= 16)


@functools.cache
def table(arch: str) -> dict[LinearSizes, LinearConfig]:
    """The package's settings for an architecture, and over them the user's."""
    shipped = shipped_table(arch) if tuning_file.uses_shipped() else {}
    return shipped | users_tables().get(arch, {})


def shipped_table(arch: str) -> dict[LinearSizes, LinearConfig]:
    file = resources.files("fusion_kernels") / "tables" / f"{arch}.json"
    return parse_table(file.read_bytes(), Card(arch)) if file.is_file() else {}


@functools.cache
def users_tables() -> dict[str, dict[LinearSizes, LinearConfig]]:
    """What `fusion-passes tune` has found, by architecture. A process reads it once."""
    found = {}
    for file in users_files():
        try:
            found[file.stem] = read_table(file)
        except ValueError as error:
            kept = ", but for its verdicts," * bool(tuning_file.users_verdicts().get(file.stem))
            message = "%s; it is ignored%s and left as it is"
            logging.getLogger("fusion_passes").warning(message, error, kept)
    return found


def read_table(file: Path) -> dict[LinearSizes, LinearConfig]:
    try:
        return parse_table(file.read_bytes(), Card(file.stem))
    except (OSError, ValueError) as error:
        raise ValueError(f"the tuning file {file} is unusable: {error}") from None


def parse_table(text: str | bytes, card: Card = HOPPER) -> dict[LinearSizes, LinearConfig]:
    entries, _ = tuning_file.parse(text)
    try:
        rows = [(LinearSizes(**r["problem"]), LinearConfig(**r["config"])) for r in entries]
    except (KeyError, TypeError) as error:
        raise ValueError(f"it is not a launch table ({error!r})") from None
    for index, (sizes, config) in enumerate(rows):
        if not _is_valid(sizes, config):
            raise ValueError(f"entry {index + 1} has settings that no kernel takes")
        if config.kernel != "cublas" and (excess := _excess(sizes, config, card)):
            raise ValueError(f"entry {index + 1} cannot be launched: {excess}")
    return dict(rows)


def _is_valid(sizes: LinearSizes, config: LinearConfig) -> bool:
    if any(type(getattr(x, f.name)) is not f.type for x in (sizes, config) for f in fields(x)):
        return False
    if config.kernel != "gemm" and (config.kernel, sizes.tokens) != ("gemv", 1):
        return config.kernel == "cublas"
    blocks = config.block_n, config.block_k, config.num_warps, config.slices
    is_whole = all(size > 0 and size == next_power_of_2(size) for size in blocks)
    lines = config.prefetch // 64
    is_whole = is_whole and lines in (0, next_power_of_2(lines))
    return is_whole and min(config.num_stages, config.splits, sizes.tokens, sizes.n, sizes.k) > 0


def _excess(sizes: LinearSizes, config: LinearConfig, card: Card) -> str | None:
    """What valid settings ask for beyond the limits of the card or of Triton."""
    if config.num_warps * (32 if card.capability else 64) > _MAX_THREADS:
        return f"{config.num_warps} warps are more than {_MAX_THREADS} threads"
    is_gemm, tokens = config.kernel == "gemm", max(sizes.tokens, 16)
    step = config.block_k * (config.slices if is_gemm else 1)
    prefetched = min(config.prefetch, next_power_of_2(sizes.k)) // 64
    sums = config.slices * tokens if is_gemm else 1
    if config.block_n * max(step, prefetched, sums) > _MAX_TILE:
        return f"a tile has more than {_MAX_TILE} values"
    tiles = cdiv(sizes.k, step)
    if not is_gemm:
        return f"a row has more than {_MAX_UNROLLED} tiles" if tiles > _MAX_UNROLLED else None
    if config.block_k < 16:
        return "tensor cores need a block_k of 16 or more"
    if config.splits > 2 * tiles:  # The search rounds a row up to a power of two.
        return f"{config.splits} splits share a row of {tiles} tiles"
    # Hopper's warp groups read one more stage from shared memory. Unaligned rows have no stages.
    is_grouped = config.block_n >= 64 and config.slices == 1 and config.num_warps >= 4
    stages = config.num_stages - (not (is_grouped and card.capability == 90))
    if sizes.k % 8 or tiles <= config.splits:
        stages = 1
    # This must be a lower bound, or it would refuse a file that `tune` has written.
    staged_tokens = 0 if sizes.k % 16 or config.inline_norm else tokens
    needed = max(stages, 1) * 2 * step * (config.block_n * (1 + sizes.gated) + staged_tokens)
    if needed > card.shared_memory:
        return f"it needs {needed} bytes of shared memory, and {card.arch} has {card.shared_memory}"
    return None


def format_table(
    entries: dict[LinearSizes, LinearConfig], card_name: str, verdicts: Sequence[Verdict] = ()
) -> str:
    """JSON with one entry a line, in a fixed order, so that a retune gives a readable diff."""
    rows: list[dict[str, Any]] = [
        {"problem": asdict(sizes), "config": asdict(entries[sizes])}
        for sizes in sorted(entries, key=lambda p: (p.k, p.n, p.gated, p.norm, p.tokens))
    ]
    version = tuning_file.VERSIONS[-1] if verdicts else TABLE_VERSION
    header = json.dumps({"version": version, "card": card_name})[:-1]
    if verdicts:
        header += f', "verdicts": [\n{tuning_file.format_verdicts(verdicts)}\n]'
    return header + ', "entries": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]}\n"
