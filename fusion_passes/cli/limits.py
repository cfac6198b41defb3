"""How much the command takes on. Beyond a limit it refuses before it builds anything."""

import re
from collections.abc import Iterator
from typing import Any

from fusion_passes.cli.outcome import Failure

LAYERS = 1024
BATCH = 4096
TOKENS = 2**17
"""In one step, over all of its requests."""
CONTEXT = 2**24
NESTING = 32
_COUNTS = {
    r"(\w+_)?(n|num)_(\w+_)?(layers?|blocks)|\w*(en|de)coder_layers|depth": LAYERS,
    r"\w*(n|num)_\w*experts": 2**16,
    r"num_labels": 2**20,
}
"""By a setting's name. transformers makes an object for each of these."""


def check_options(options: Any) -> None:
    batches = getattr(options, "batch", 1)
    batch = max(batches) if isinstance(batches, list) else batches
    tokens = (options.tokens or 1) if options.command == "explain" else 1
    _check("--batch", batch, BATCH)
    _check("--tokens", tokens, TOKENS)
    _check("--batch times --tokens", batch * tokens, TOKENS)
    _check("--context", getattr(options, "context", 1), CONTEXT)


def check_settings(settings: dict[str, Any], model: str) -> None:
    """On a config as it is stored."""
    for name, given in _walk(settings, model):
        for pattern, limit in _COUNTS.items():
            if isinstance(given, int | float) and re.fullmatch(pattern, name):
                _check(f"{model}: {name}", given, limit)


def _walk(tree: Any, model: str, depth: int = 1) -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, dict | list):
        return
    if depth > NESTING:
        raise Failure(f"{model} is nested too deeply: the limit is {NESTING} levels")
    for name, given in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield str(name), given
        yield from _walk(given, model, depth + 1)


def _check(what: str, given: float, limit: int) -> None:
    if given > limit:
        raise Failure(f"{what} is {given}, and the limit is {limit}")
