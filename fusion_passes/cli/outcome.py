"""What a subcommand hands back, and how it fails."""

import contextlib
import errno
import os
import sys
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any

_NO_MEMORY = ("allocate memory", "not enough memory", "bad_alloc", "out of memory")


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    """The command ran, and found a fault."""
    BAD_INPUT = 2
    UNAVAILABLE = 3
    """The machine lacks a GPU, memory or a package."""


class Failure(Exception):
    """Ends the command with one line."""

    def __init__(self, message: str, code: Exit = Exit.BAD_INPUT) -> None:
        super().__init__(message)
        self.code = code


@dataclass
class Answer:
    text: str
    data: dict[str, Any]
    """What `--json` prints."""
    code: Exit = Exit.OK


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def gist(error: BaseException) -> str:
    """An exception's message as one line of a bounded length."""
    text = " ".join(str(error).split("\n\n")[0].split()) or type(error).__name__
    return text if len(text) <= 400 else text[:400] + "..."


def is_out_of_memory(error: BaseException | None) -> bool:
    """The error or its cause. For the host's memory, PyTorch raises a plain `RuntimeError`."""
    if error is None:
        return False
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or getattr(error, "errno", None) == errno.ENOMEM
        or (isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY))
        or is_out_of_memory(error.__cause__ or error.__context__)
    )


def as_failure(error: Exception, has_layers: bool = False) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, ModuleNotFoundError):
        return Failure(f"{gist(error)}; install it, or fusion-passes[cli]", Exit.UNAVAILABLE)
    if is_out_of_memory(error):
        return Failure(
            "out of memory" + "; --layers makes the model smaller" * has_layers, Exit.UNAVAILABLE
        )
    return Failure(f"{type(error).__name__}: {gist(error)} (--traceback has more)", Exit.FAILED)


def cause_of(failed: CompletedProcess[str]) -> str:
    """Why a Python process failed, in one line."""
    lines = failed.stderr.strip().splitlines()
    if causes := [line for line in lines if "Error" in line]:
        return causes[-1]
    return ": ".join([f"exit code {failed.returncode}", *lines[-1:]])


def require_gpu(what: str) -> None:
    import torch

    if not torch.cuda.is_available():
        raise Failure(f"{what} needs a GPU, and PyTorch finds none", Exit.UNAVAILABLE)


def host_memory() -> int:
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with contextlib.suppress(OSError, ValueError):  # Only a container has a number there.
        limit = min(limit, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return limit


def require_host_memory(needed: int) -> None:
    """Linux hands out more memory than it has, and then kills the process without a word."""
    if needed > (limit := host_memory()):
        raise Failure(
            f"out of memory: the weights need {needed / 1e9:.0f} GB, and the host has "
            f"{limit / 1e9:.0f}; --layers makes the model smaller",
            Exit.UNAVAILABLE,
        )


def require_writable(path: Path | None) -> None:
    """Checked before the work whose result goes there."""
    if path is not None and (path.is_dir() or not path.parent.is_dir()):
        raise Failure(f"cannot write {path}: it is a folder, or its folder does not exist")
    if path is not None and not os.access(path if path.exists() else path.parent, os.W_OK):
        raise Failure(f"cannot write {path}: permission denied")


def columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
