"""Turning what the user wrote into a list of passes. Imports neither torch nor any kernel."""

import difflib
import importlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

PASS_NAMES = (
    "qk_norm_rope",
    "rope_kv_cache",
    "add_rms_norm",
    "gated_activation",
    "fused_linear",
    "attention",
    "norm_quant",
    "activation_quant",
    "quant_matmul",
    "mla",
    "linear_attention",
)


@dataclass(frozen=True)
class Selection:
    names: tuple[str, ...]
    """The built-in passes."""
    own: tuple[Any, ...]
    """The user's rules (with `register`) and graph passes (callable)."""


def select(passes: str | Iterable[Any]) -> Selection:
    """Read a list such as `["all", "-fused_linear", "pkg.module:Class"]`, from left to right.

    A list that starts by removing a pass starts from all of them.
    """
    if isinstance(passes, str):
        passes = passes.split(",")
    if not isinstance(passes, list | tuple):
        raise TypeError(f"the passes must be a list of names, not {passes!r}")
    names: set[str] = set()
    own: list[Any] = []
    for index, entry in enumerate(passes):
        if isinstance(entry, str) and ":" not in entry:
            removes = entry.strip().startswith("-")
            if removes and index == 0:
                names.update(PASS_NAMES)
            (names.difference_update if removes else names.update)(_resolve(entry))
            continue
        loaded = _load(entry)
        if isinstance(inner := getattr(loaded, "selection", None), Selection):
            names.update(inner.names)
            own.extend(inner.own)
        else:
            own.append(loaded)
    return Selection(tuple(name for name in PASS_NAMES if name in names), tuple(own))


def _resolve(entry: str) -> list[str]:
    def letters(name: str) -> str:
        return re.sub(r"[\s_-]", "", name).casefold()

    known = {letters(name): name for name in ("all", *PASS_NAMES)}
    if (name := known.get(letters(entry))) is not None:
        return list(PASS_NAMES) if name == "all" else [name]
    (nearest,) = difflib.get_close_matches(letters(entry), known, n=1, cutoff=0)
    raise ValueError(
        f"unknown pass {entry!r}; the nearest is {known[nearest]!r}. Valid passes: "
        f"{', '.join(known.values())}, or 'pkg.module:Class' for your own"
    )


def _load(entry: Any) -> Any:
    loaded = entry
    if isinstance(entry, str):
        module, _, name = (part.strip() for part in entry.partition(":"))
        try:
            loaded = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError, ValueError) as error:
            raise ValueError(f"cannot load the pass {entry!r}: {error}") from error
    if isinstance(loaded, type):
        loaded = loaded()
    if not (hasattr(loaded, "register") or callable(loaded)):
        raise TypeError(
            f"a pass must be a name, a rule with register(pm_pass) or a callable, not {entry!r}"
        )
    return loaded
