"""Run benchmark suites on this GPU, each beside its baselines, and update the card's results."""

import argparse
import datetime
import importlib
import os
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from tools.bench import jobs
from tools.bench.runner import Runner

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
_TIMING_GIGABYTES = 18
"""Kept free for the job that is being timed."""


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except FileNotFoundError:
        return ""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--only", default="", help="a regular expression that job names must match")
    parser.add_argument("--list", action="store_true", help="print the job names and stop")
    parser.add_argument(
        "--at-once", type=int, default=os.cpu_count(), help="jobs that prepare together"
    )
    parser.add_argument("--prepare-seconds", type=float, default=900)
    parser.add_argument("--commit", default=_output("git", "rev-parse", "--short", "HEAD"))
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for results")
    options = parser.parse_args()

    suites = [importlib.import_module(f"tools.bench.{suite}") for suite in options.suites]
    chosen = [job for suite in suites for job in suite.jobs() if re.search(options.only, job.name)]
    if options.list:
        print(*(job.name for job in chosen), sep="\n")
        return
    facts = _output("nvidia-smi", "--query-gpu=name,memory.free", "--format=csv,noheader,nounits")
    card, _, mebibytes = facts.partition("\n")[0].partition(", ")
    if not card or not chosen:
        sys.exit("no job matches --only" if card else "the benchmarks need an NVIDIA GPU")

    path = options.out / (re.sub(r"\W+", "-", card.lower()) + ".jsonl")
    rows = jobs.load(path)
    libraries = " ".join(f"{name}=={version(name)}" for name in ("torch", "triton", "transformers"))
    context = {"commit": options.commit, "date": str(datetime.date.today()), "with": libraries}

    def emit(row: jobs.Row) -> None:
        print(*row.values(), sep=" | ", flush=True)
        rows.append(row | context)

    room = int(mebibytes) * 2**20 / 1e9 - _TIMING_GIGABYTES
    runner = Runner(emit, options.at_once, room, options.prepare_seconds)
    if failed := runner.run(chosen, after_timing=lambda: jobs.save(path, rows)):
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
