"""How much of the shipped speed `tune` finds by itself: `python -m tools.recovery qwen3-0.6b`

Each model is tuned with this card treated as unknown, and with an empty tuning folder. Its first
layers are then timed in transformers: without the passes, untuned, tuned, and as shipped.
"""

import argparse
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from fusion_kernels.cards import tuning_file
from fusion_kernels.cards.card import card_of
from fusion_kernels.linear import config as settings
from fusion_passes.cli.crew import Crew
from fusion_passes.cli.main import main as command
from fusion_passes.cli.models import Source
from fusion_passes.cli.outcome import columns
from fusion_passes.cli.trials import Job
from fusion_passes.tuning.processes import preload
from tools import models

_MODELS = ["llama-3.2-1b", "qwen3-30b-a3b", "qwen3-0.6b"]
_RECOVERY = 0.95


def tune(model: Path, options: argparse.Namespace) -> float:
    """The seconds that it took. The result is in the model's folder."""
    os.environ.update(FUSION_PASSES_SHIPPED="0", FUSION_PASSES_TUNING=str(model / "tuned"))
    for cached in (settings.table, settings.users_tables, tuning_file.users_verdicts):
        cached.cache_clear()
    flags = ["--layers", options.layers, "--seconds", options.seconds, "--tokens", *options.batch]
    print("fusion-passes tune MODEL", *flags)
    started = time.monotonic()
    command(["tune", str(model), *map(str, flags)])
    torch.cuda.empty_cache()
    return time.monotonic() - started


def compare(model: Path, options: argparse.Namespace) -> bool:
    """Whether the tuned step is nearly as fast as the shipped one, and none is below the host."""
    card = card_of(torch.device("cuda"))
    tuning_file.users_verdicts.cache_clear()
    found = tuning_file.users_verdicts().get(card.arch, [])
    empty = {"FUSION_PASSES_TUNING": str(model / "empty")}
    job = Job(str(model), False, options.layers, 1, "transformers", "bfloat16", options.batch, card)
    jobs = {
        "Inductor": job,
        "Untuned": replace(job, verdicts=[], environment=empty),
        "Tuned": replace(job, verdicts=found),
        "Shipped": replace(job, verdicts=[], environment=empty | {"FUSION_PASSES_SHIPPED": "1"}),
    }
    hollow = Source(str(model)).build("meta", torch.bfloat16, options.layers)
    runs = Crew(job.host, sum(x.nbytes for x in hollow.parameters())).run([*jobs.values()])
    if failures := {name: x.failure for name, x in zip(jobs, runs, strict=True) if x.failure}:
        print("Failed:", failures)
        return False
    rows, is_met = [["Batch", *(f"{x}, us" for x in jobs), "Of the speed", "Of the saving"]], True
    for batch in options.batch:
        host, untuned, tuned, shipped = times = [each.us[batch] for each in runs]
        shares = shipped / tuned, (host - tuned) / (host - shipped)
        rows.append([str(batch), *(f"{x:.1f}" for x in times), *(f"{x:.1%}" for x in shares)])
        is_met &= shares[0] >= _RECOVERY and max(untuned, tuned) <= host
    print(columns(rows))
    return is_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=_MODELS, help="names from tools/models.py")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--layers", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=75, help="for each model's tune")
    options = parser.parse_args()
    options.batch.sort()
    preload()
    configs = {name: models.config(name, options.layers) for name in options.models}
    started, missed = time.monotonic(), []
    for name, config in configs.items():
        print(f"\n{name}, {options.layers} layers, on {torch.cuda.get_device_name()}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            print(f"tune took {tune(Path(folder), options):.0f} s", flush=True)
            missed += [name] * (not compare(Path(folder), options))
        print(f"{time.monotonic() - started:.0f} s in all", flush=True)
    print(f"Under {_RECOVERY:.0%}, or slower than Inductor: {', '.join(missed) or 'none'}")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
