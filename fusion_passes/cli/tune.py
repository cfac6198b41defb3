"""`fusion-passes tune`: launch settings for a model's linear layers, then verdicts on its ops."""

import importlib.util
import os
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from fusion_kernels.cards import tuning_file
from fusion_kernels.cards.card import Card, card_of
from fusion_kernels.cards.verdicts import Verdict, updated
from fusion_kernels.linear import config as settings
from fusion_kernels.linear.config import CUBLAS, LinearConfig, LinearSizes, bucket
from fusion_passes.cli.models import Source
from fusion_passes.cli.outcome import Answer, Exit, Failure, columns, progress, require_gpu
from fusion_passes.cli.quantisation import Quantisation
from fusion_passes.cli.ranks import Rank
from fusion_passes.cli.steps import step_of
from fusion_passes.cli.survey import Survey
from fusion_passes.cli.tune_ops import settle_ops
from fusion_passes.tuning.processes import preload
from fusion_passes.tuning.search import Heads, climb

_SEARCH_SHARE = 1 / 6


def run(options: Any) -> Answer:
    deadline = time.monotonic() + options.seconds
    if torch.cuda.is_available():
        preload()
    source = Source.of(options)
    if options.tp > 1 and options.host == "vllm":  # As for `bench`.
        raise Failure("--tp times one rank's shapes only with --host transformers")
    rank = Rank(source, options.tp, torch.bfloat16) if options.tp > 1 else None
    require_gpu("tune")
    if importlib.util.find_spec(options.host) is None:
        raise Failure(f"{options.host} is not installed", Exit.UNAVAILABLE)
    card, name = card_of(torch.device("cuda")), torch.cuda.get_device_name()
    path = settings.users_folder() / f"{card.arch}.json"
    stored = save(path, {}, name)  # Whatever is wrong with the file shows before the search.
    buckets = sorted({*map(bucket, options.tokens)})
    found = Answer("No linear layer has launch settings to search.", {"entries": []})
    if groups := groups_of(source, card, buckets, rank, options.host):
        found = _search(source, groups, card, name, path, _SEARCH_SHARE * options.seconds)

    def keep(verdicts: list[Verdict]) -> None:
        save(path, {}, name, verdicts)

    ops = settle_ops(source, card, options, stored, keep, deadline)
    data = {"file": str(path), "card": name, **found.data, **ops.data}
    return Answer("\n\n".join([found.text, ops.text, f"Saved in {path}"]), data, ops.code)


def _search(
    source: Source,
    groups: list[list[LinearSizes]],
    card: Card,
    name: str,
    path: Path,
    seconds: float,
) -> Answer:
    best, tuned = dict(settings.table(card.arch)), dict[LinearSizes, LinearConfig]()
    progress(f"Searching for {seconds:.0f} s. Each round is saved, so you may stop early")
    for done in climb([(_heads(source.config), each) for each in groups], best, seconds):
        tuned |= {problem: best[problem] for problem in done.problems}
        save(path, tuned, name)
        part = f"{len(done.problems)} linear layers, {done.problems[0].tokens} tokens"
        progress(f"{part}: {done.us:.1f} us, with cuBLAS {done.cublas_us:.1f}")

    rows = [["Outputs x inputs", "Our kernel at tokens", "cuBLAS at"]]
    by_layer: dict[str, tuple[list[str], list[str]]] = {}
    for problem, config in tuned.items():
        layer = (
            f"{problem.n} x {problem.k}" + " gated" * problem.gated + " after a norm" * problem.norm
        )
        by_layer.setdefault(layer, ([], []))[config == CUBLAS].append(str(problem.tokens))
    rows += [[layer, *(", ".join(each) for each in sides)] for layer, sides in by_layer.items()]
    entries = [{"problem": asdict(p), "config": asdict(c)} for p, c in tuned.items()]
    return Answer(columns(rows), {"entries": entries})


def groups_of(
    source: Source, card: Card, buckets: Any, rank: Rank | None = None, host: str = "transformers"
) -> list[list[LinearSizes]]:
    """Each kind of layer's problems at each token count, as the pass would meet them."""
    survey = Survey(["all"], True, card)
    quantisation = None
    if host == "vllm" and source.is_quantised:  # Only the layers that stay in 16 bits are left.
        quantisation = Quantisation(source.quantisation | {"quant_method": "unknown"}, card)
    survey.take(source, step_of(source, 1, 1), torch.bfloat16, rank, quantisation)
    if host == "vllm":  # Its output head is in no graph.
        survey.parts.pop(None, None)
    kinds = dict.fromkeys(tuple(part.linears) for part in survey.parts.values() if part.linears)
    return [
        [replace(each, tokens=tokens) for each in dict.fromkeys(kind)]
        for tokens in buckets
        for kind in kinds
    ]


def _heads(config: Any) -> Heads:
    """Only a neighbour in the timed chain has them, so others will do where they are unusual."""
    text = config.get_text_config()
    heads = [
        getattr(text, name, None)
        for name in ("num_attention_heads", "num_key_value_heads", "head_dim")
    ]
    query, shared, size = (each if isinstance(each, int) else 0 for each in heads)
    return (query, shared, size) if query and shared and size in (64, 128, 256) else (16, 8, 128)


def save(
    path: Path,
    entries: dict[LinearSizes, LinearConfig],
    card_name: str,
    verdicts: Sequence[Verdict] = (),
) -> list[Verdict]:
    """Add to what the file holds, and return all its verdicts.

    It is replaced in one step, and never if it cannot be read.
    """
    try:
        stored = settings.read_table(path) if path.exists() else {}
        earlier = tuning_file.parse(path.read_bytes())[1] if path.exists() else []
    except ValueError as error:
        raise Failure(f"{error}; it is left as it is, so move it away to tune again") from None
    judged = updated(earlier, verdicts)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("w", encoding="utf-8") as file:
                file.write(settings.format_table(stored | entries, card_name, judged))
                file.flush()
                os.fsync(file.fileno())
            if entries or verdicts:
                draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from None
    return judged
