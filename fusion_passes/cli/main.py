"""Reading the command line, and printing a subcommand's outcome or its one line of failure."""

import argparse
import atexit
import contextlib
import gc
import importlib
import json
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from fusion_passes.cli import limits
from fusion_passes.cli.outcome import as_failure

JSON_VERSION = 1
_EPILOG = "Exit codes: 0 done, 1 a check failed, 2 bad input, 3 no GPU, memory or package."


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="fusion-passes", epilog=_EPILOG)
    commands = root.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, takes_model: bool = True) -> argparse.ArgumentParser:
        each = commands.add_parser(name, help=summary, description=summary, epilog=_EPILOG)
        each.add_argument("--json", action="store_true", help="print the result as JSON")
        each.add_argument("--traceback", action="store_true", help="show where an error arose")
        if takes_model:
            each.add_argument(
                "model", metavar="MODEL", help="a hub name, a folder or a config.json"
            )
            each.add_argument(
                "--trust-remote-code", action="store_true", help="run the model's own code"
            )
        return each

    explain = command("explain", "what is fused in each layer, and what is not and why")
    explain.add_argument("--batch", type=_positive, default=1)
    explain.add_argument(
        "--tokens",
        type=_positive,
        help="new tokens of each request; default: 1, or 128 for an encoder",
    )
    explain.add_argument(
        "--card", help="such as A100, 'RTX 4090' or sm_89; default: this machine's, or sm_90"
    )
    explain.add_argument("--html", type=Path, metavar="FILE", help="also write a page with graphs")
    verify = command("verify", "compare fused and unfused results with a higher precision")
    verify.add_argument("--random", action="store_true", help="use random weights")
    bench = command("bench", "time a decode step beside the baseline, with random weights")
    bench.add_argument("--batch", type=_positive, nargs="+", default=[1, 8, 32])
    bench.add_argument("--context", type=_positive, default=128, help="tokens before the step")
    bench.add_argument("--plot", type=Path, default=Path("fusion-passes-bench.svg"), metavar="FILE")
    tune = command("tune", "find launch settings for this GPU, and which ops pay on it")
    tune.add_argument("--seconds", type=_positive, default=300, help="when to be done")
    tune.add_argument("--layers", type=_positive, default=6, help="time only the first so many")
    tune.add_argument(
        "--tokens",
        type=int,
        nargs="+",
        choices=(1, 8, 16, 32, 64),
        default=[1, 8, 32, 64],
        help="the batches to time; default: 1 8 32 64",
    )
    command("doctor", "versions, the GPU, and whether both hosts are hooked", takes_model=False)

    for each in (explain, verify, bench):
        each.add_argument("--passes", default="all", help="such as all,-attention,pkg.module:Class")
        each.add_argument("--force", action="store_true", help="also rewrite where it does not pay")
    for each in (explain, verify, bench, tune):
        each.add_argument(
            "--dtype",
            choices=("bfloat16", "float16", "float32"),
            help="default: float16 for a checkpoint in it, otherwise bfloat16",
        )
    for each in (explain, bench, tune):
        each.add_argument(
            "--tp", type=_positive, default=1, metavar="N", help="take the shapes of one of N ranks"
        )
    for each in (explain, bench, tune):
        each.add_argument("--host", choices=("transformers", "vllm"), default="transformers")
    for each in (verify, bench):
        each.add_argument("--layers", type=_positive, help="keep only the first so many")
    return root


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Libraries and child processes print too, and standard output is for the result."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@contextlib.contextmanager
def _collecting_seldom() -> Iterator[None]:
    """Imports and tracing make millions of objects that live on. Each collection visits them."""
    thresholds = gc.get_threshold()
    gc.set_threshold(1_000_000)
    atexit.register(gc.freeze)  # Python collects several times more as it exits.
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def main(arguments: list[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    header = {"version": JSON_VERSION, "command": options.command}
    try:
        limits.check_options(options)
        # The other commands hold real weights, which must be freed promptly.
        pace = _collecting_seldom if options.command == "explain" else contextlib.nullcontext
        with _output_to_stderr(), pace(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            outcome = importlib.import_module(f"fusion_passes.cli.{options.command}").run(options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if options.traceback:
            raise
        failure = as_failure(error, "layers" in options)
        print(f"fusion-passes: {failure}", file=sys.stderr)
        if options.json:
            print(json.dumps({**header, "error": str(failure)}))
        return int(failure.code)
    print(json.dumps({**header, **outcome.data}, indent=1) if options.json else outcome.text)
    return int(outcome.code)
