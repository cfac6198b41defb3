"""The key under which Inductor and vLLM cache graphs that our passes have rewritten."""

import functools
import hashlib
import importlib.util
import inspect
import pickle
import sys
import uuid
from pathlib import Path
from typing import Any

from fusion_kernels.cards.tuning_file import uses_shipped, verdicts_in_force
from fusion_kernels.linear.config import users_tables
from fusion_passes.selection import Unbuilt

_PACKAGES = ("fusion_kernels", "fusion_patterns", "fusion_passes")


@functools.cache
def source_digest() -> str:
    """A hash of every rule, kernel, fake function and launch table."""
    digest = hashlib.sha256()
    for package in _PACKAGES:
        spec = importlib.util.find_spec(package)
        root = Path(spec.origin).parent  # type: ignore[union-attr, arg-type]
        for file in sorted([*root.rglob("*.py"), *root.rglob("*.json")]):
            digest.update(file.relative_to(root).as_posix().encode() + b"\0" + file.read_bytes())
    return digest.hexdigest()


def identify(own: Any) -> str:
    """A hash of a user's rule or pass: its `uuid()`, or else its source files and its state.

    What cannot be identified gets a fresh value, so that it misses the cache.
    """
    if hasattr(own, "uuid"):
        identity = own.uuid()
        return uuid.uuid4().hex if identity is None else repr(identity)
    definitions: Any = [own] if inspect.isfunction(own) else type(own).__mro__[:-1]
    if isinstance(own, Unbuilt):  # A pass, and the pattern classes that its module has imported.
        beside = vars(sys.modules[own.definition.__module__]).values()
        patterns = [x for x in beside if isinstance(x, type) and hasattr(x, "get_inputs")]
        definitions = [*own.definition.__mro__[:-1], *patterns]
    try:
        digest = hashlib.sha256(pickle.dumps(own))
        for definition in definitions:
            digest.update(Path(inspect.getfile(definition)).read_bytes())
    except (OSError, TypeError, AttributeError, pickle.PicklingError):
        return uuid.uuid4().hex
    return digest.hexdigest()


def cache_key(*options: Any) -> str:
    tuning = users_tables(), verdicts_in_force(), uses_shipped()
    return hashlib.sha256(repr((source_digest(), tuning, options)).encode()).hexdigest()
