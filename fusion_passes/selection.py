"""Turning what the user wrote into a list of passes. Imports neither torch nor any kernel."""

import difflib
import importlib
import inspect
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from fusion_patterns.passes import PASS_NAMES

_FROM_THE_MODEL = ("head_dim", "num_heads", "num_kv_heads", "eps")


@dataclass(frozen=True)
class Unbuilt:
    """A user's class that takes vLLM's config, and perhaps the sizes of an attention layer."""

    definition: type
    parameters: tuple[str, ...]

    @property
    def name(self) -> str:
        return getattr(self.definition, "name", self.definition.__name__)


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
            _read(entry, index == 0, names, PASS_NAMES, "pass")
            continue
        loaded = _load(entry)
        if isinstance(inner := getattr(loaded, "selection", None), Selection):
            names.update(inner.names)
            own.extend(inner.own)
        else:
            own.append(loaded)
    return Selection(tuple(name for name in PASS_NAMES if name in names), tuple(own))


def select_names(entries: str | Iterable[str], valid: tuple[str, ...], kind: str) -> list[str]:
    """As `select`, for a list that holds only names."""
    given: Any = entries.split(",") if isinstance(entries, str) else entries
    if not isinstance(given, list | tuple) or not all(isinstance(each, str) for each in given):
        raise TypeError(f'the {kind}s must be a list of names, such as ["all"], not {entries!r}')
    names: set[str] = set()
    for index, entry in enumerate(given):
        _read(entry, index == 0, names, valid, kind)
    return [name for name in valid if name in names]


def is_forced() -> bool:
    return os.environ.get("FUSION_PASSES_FORCE") == "1"


def _read(entry: str, is_first: bool, names: set[str], valid: tuple[str, ...], kind: str) -> None:
    removes = entry.strip().startswith("-")
    if removes and is_first:
        names.update(valid)
    (names.difference_update if removes else names.update)(_resolve(entry, valid, kind))


def _resolve(entry: str, valid: tuple[str, ...], kind: str) -> list[str]:
    def letters(name: str) -> str:
        return re.sub(r"[\s_-]", "", name).casefold()

    known = {letters(name): name for name in ("all", *valid)}
    if (name := known.get(letters(entry))) is not None:
        return list(valid) if name == "all" else [name]
    (nearest,) = difflib.get_close_matches(letters(entry), known, n=1, cutoff=0)
    kinds, own = (
        ("passes", ", or 'pkg.module:Class' for your own") if kind == "pass" else (f"{kind}s", "")
    )
    raise ValueError(
        f"unknown {kind} {entry!r}; the nearest is {known[nearest]!r}. Valid {kinds}: "
        f"{', '.join(known.values())}{own}"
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
        parameters = inspect.signature(loaded).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if needed := [p.name for p in named if p.default is p.empty]:
            if unknown := [name for name in needed[1:] if name not in _FROM_THE_MODEL]:
                raise TypeError(
                    f"cannot build the pass {entry!r}: it takes {unknown[0]!r}. After vLLM's "
                    f"config a class may take {', '.join(_FROM_THE_MODEL)}; or pass an instance"
                )
            return Unbuilt(
                loaded, (needed[0], *(p.name for p in named if p.name in _FROM_THE_MODEL))
            )
        loaded = loaded()
    if not (hasattr(loaded, "register") or callable(loaded)):
        raise TypeError(
            f"a pass must be a name, a rule with register(pm_pass) or a callable, not {entry!r}"
        )
    return loaded
