"""Where a user's tuning files are, and the verdicts in them. `linear.config` reads the rest."""

import contextlib
import functools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fusion_kernels.cards.verdicts import Verdict

VERSIONS = 1, 2
"""The first has launch settings, and the second adds verdicts."""


def uses_shipped() -> bool:
    """If not, a card that we have timed gets what one that we have never seen would."""
    given = os.environ.get("FUSION_PASSES_SHIPPED", "1")
    return given.strip().lower() not in ("0", "false", "off", "no")


def users_folder() -> Path:
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return Path(os.environ.get("FUSION_PASSES_TUNING") or Path(home, "fusion_passes"))


def users_files() -> list[Path]:
    try:
        return sorted(x for name in ("sm_*.json", "gfx*.json") for x in users_folder().glob(name))
    except OSError:  # Such as another user's home, in a container.
        return []


@functools.cache
def users_verdicts() -> dict[str, list[Verdict]]:
    """By architecture. A process reads them once."""
    found = {}
    for file in users_files():
        with contextlib.suppress(OSError, ValueError):  # `users_tables` warns of such a file.
            found[file.stem] = parse(file.read_bytes())[1]
    return found


def parse(text: str | bytes) -> tuple[Any, list[Verdict]]:
    """The entries as they are stored, and the verdicts."""
    try:
        stored = json.loads(text)
        if (version := stored["version"]) not in VERSIONS:
            raise ValueError(f"cannot read version {version!r} of the launch table format")
        rows = stored["verdicts"] if version > 1 else []
        return stored["entries"], [_verdict(i + 1, **row) for i, row in enumerate(rows)]
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except (KeyError, TypeError) as error:
        raise ValueError(f"it is not a launch table ({error!r})") from None


def _verdict(
    number: int, op: Any, model: Any, cases: Any, losses: Any, remark: Any, is_fault: Any
) -> Verdict:
    if not (
        isinstance(cases, list)
        and all(isinstance(each, str) for each in (op, model, *cases))
        and isinstance(losses, dict)
        and isinstance(is_fault, bool)
        and all(size.isdecimal() and int(size) > 0 for size in losses)
        and all(why is None or (isinstance(why, str) and why) for why in (remark, *losses.values()))
    ):
        raise ValueError(f"verdict {number} is malformed")
    by_batch = {int(size): why for size, why in losses.items()}
    return Verdict(op, model, tuple(cases), by_batch, remark, is_fault)


def format_verdicts(verdicts: Sequence[Verdict]) -> str:
    ordered = sorted(verdicts, key=lambda each: (each.op, each.model, each.cases or ()))
    return ",\n".join(json.dumps(vars(each)) for each in ordered)


class Question(NamedTuple):
    """One that a verdict could settle, and its answer."""

    op: str
    case: str
    batch: int | None
    """`None` if it is asked for many at once."""
    pays: bool


@dataclass
class Trial:
    """In a process that `tune` has started, these verdicts stand for the file's."""

    verdicts: Sequence[Verdict]
    asked: set[Question] = field(default_factory=set)


trials: dict[str, Trial] = {}
"""By architecture."""


def verdicts_in_force() -> dict[str, Sequence[Verdict]]:
    return {**users_verdicts(), **{arch: each.verdicts for arch, each in trials.items()}}
