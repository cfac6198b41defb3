"""Run benchmark suites on this GPU, each beside its baselines, and update the card's results."""

import argparse
import datetime
import functools
import importlib
import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from tools.bench import jobs
from tools.bench.runner import Runner, start_importing

SUITES = (
    "kernels",
    "linear",
    "attention",
    "quant",
    "latent",
    "lightning",
    "moe",
    "overrides",
    "huggingface",
    "generate",
    "vllm",
    "serving",
)
RESULTS = Path(__file__).parents[1] / "results"
_TIMING_GIGABYTES, _SPARE_GIGABYTES = 18, 6
"""Kept free for the job that is being timed. Whole models take what they need before that."""
_WHOLE_MODELS = {"huggingface", "generate", "vllm", "serving"}


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return ""


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="+", choices=SUITES)
    add("--only", nargs="+", default=[""], help="regular expressions for job names, first to last")
    add("--list", action="store_true", help="print the jobs and their GPU memory, and stop")
    add("--share-weights", action="store_true", help="let layers share weights, to fit more jobs")
    add(
        "--kernels", type=int, nargs="+", default=[], help="log vLLM's kernels at these batch sizes"
    )
    add(
        "--clients",
        type=int,
        nargs="+",
        default=jobs.Choices().clients,
        help="which of these to serve",
    )
    add("--largest-batch", type=int, default=jobs.Choices().largest_batch, help="of vLLM's steps")
    add("--at-once", type=int, default=os.cpu_count(), help="jobs that prepare together")
    add("--prepare-seconds", type=float, default=900, help="for one job")
    add("--seconds", type=float, default=math.inf, help="for all jobs")
    add("--commit", default=_output("git", "rev-parse", "--short", "HEAD"))
    add("--out", type=Path, default=RESULTS, help="the folder for results")
    add("--log", type=Path, default=Path(os.devnull), help="a file for the jobs' own output")
    return parser.parse_args()


def _chosen(suites: list[str], patterns: list[str]) -> Iterator[jobs.Job]:
    for suite in suites:
        for job in importlib.import_module(f"tools.bench.{suite}").jobs():
            if places := [i for i, pattern in enumerate(patterns) if re.search(pattern, job.name)]:
                job.place = places[0]
                yield job


def main() -> None:
    options = _options()
    jobs.Choices(*(getattr(options, name) for name in jobs.Choices._fields)).publish()
    if not options.list:
        start_importing()
    chosen = sorted(_chosen(options.suites, options.only), key=lambda job: job.place)
    if options.list:
        print(*(f"{job.name} ({job.gigabytes:.0f} GB)" for job in chosen), sep="\n")
        return
    facts = _output("nvidia-smi", "--query-gpu=name,memory.free", "--format=csv,noheader,nounits")
    card, _, mebibytes = facts.partition("\n")[0].partition(", ")
    if not card or not chosen:
        sys.exit("no job matches --only" if card else "the benchmarks need an NVIDIA GPU")

    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / (re.sub(r"\W+", "-", card.lower()) + ".jsonl")
    libraries = " ".join(f"{name}=={version(name)}" for name in ("torch", "triton", "transformers"))
    now = datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%d %H:%M")
    context = {"commit": options.commit, "date": now, "with": libraries}
    context |= {"flags": "--share-weights"} if options.share_weights else {}
    spare = _SPARE_GIGABYTES if _WHOLE_MODELS.issuperset(options.suites) else _TIMING_GIGABYTES
    room = int(mebibytes) * 2**20 / 1e9 - spare
    with path.open("a") as results, options.log.open("a") as log:

        def emit(row: jobs.Row) -> None:
            print(*row.values(), sep=" | ", flush=True)
            print(json.dumps(row | context), file=results, flush=True)

        keep_log = functools.partial(print, file=log, flush=True)
        runner = Runner(emit, options.at_once, room, options.prepare_seconds, keep_log)
        unfinished = runner.run(chosen, options.seconds)
    jobs.save(path, jobs.load(path))
    if unfinished:
        sys.exit(f"not finished: {', '.join(unfinished)}")


if __name__ == "__main__":
    main()
