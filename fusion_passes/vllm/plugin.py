"""The entry point that gives `CompilationConfig` our two fields, and names our backend.

`LLM(...)` builds its config before general plugins load, so this is a platform plugin that claims
no platform: those load while vLLM is first imported. Until someone uses a field, it imports only
the standard library, and it never raises.
"""

import contextlib
import functools
import sys
from dataclasses import field
from types import ModuleType
from typing import Any

from fusion_passes.vllm.hooks.imports import after_import
from fusion_passes.vllm.releases import cannot_hook

_CONFIG_MODULE = "vllm.config.compilation"
_FIELDS = frozenset(("custom_passes", "custom_overrides"))


@functools.cache  # vLLM may call it more than once.
def register() -> None:
    too_late = _CONFIG_MODULE in sys.modules
    after_import(_CONFIG_MODULE, functools.partial(_hook, too_late=too_late))
    after_import("vllm.v1.attention.backends.registry", _offer_backend)


def _offer_backend(module: ModuleType) -> None:
    """Be `attention_backend="CUSTOM"`, by name only, until someone else claims that."""
    with contextlib.suppress(Exception):
        custom = module.AttentionBackendEnum.CUSTOM
        if not custom.is_overridden():
            module.register_backend(custom, "fusion_passes.vllm.backends.any_backend.Backend")


def _hook(module: ModuleType, too_late: bool) -> None:
    try:
        if too_late:
            raise RuntimeError("it built its config classes before it loaded any plugin")
        module.CompilationConfig = _with_custom_passes(module)  # type: ignore[attr-defined]
    except Exception as error:
        _refuse_custom_passes(module, str(error))


def _configure() -> Any:
    try:
        from fusion_passes.vllm.hooks import configure
    except (ImportError, AttributeError) as error:
        raise cannot_hook(str(error)) from error
    return configure


def _with_custom_passes(module: ModuleType) -> type:
    stock: Any = module.CompilationConfig
    for name in _FIELDS & stock.__dataclass_fields__.keys():
        raise RuntimeError(f"its config has a {name} of its own")

    def arm_overrides(config: Any) -> None:
        if vars(config).get("custom_overrides"):
            _configure().add_overrides(config)

    def as_stock(config: Any) -> Any:
        plain = object.__new__(stock)
        vars(plain).update(vars(config))
        return plain

    class CompilationConfig(stock):
        custom_passes: list[Any] | str = field(default_factory=list)
        """The fusion-passes to run, such as `["all"]`."""
        custom_overrides: list[str] | str = field(default_factory=list)
        """The eager layers and ops to route to fusion-passes' kernels, such as `["all"]`."""

        def __setstate__(self, state: dict[str, Any]) -> None:
            self.__dict__ = dict(state)
            arm_overrides(self)  # This may be a worker, which builds no config.

        def __post_init__(self) -> None:
            super().__post_init__()
            arm_overrides(self)
            if self.custom_passes:
                from fusion_passes.selection import select

                select(self.custom_passes)  # A mistake in the list should be the first thing said.
                _configure().add_passes(self)

        def set_splitting_ops_for_v1(self, *args: Any, **kwargs: Any) -> None:
            is_default = self.splitting_ops is None
            super().set_splitting_ops_for_v1(*args, **kwargs)
            arm_overrides(self)
            if self.custom_passes:
                _configure().add_passes(self)  # The field may have been set after construction.
                if is_default:
                    _configure().keep_cache_write_in_graph(self)

        __repr__ = __str__ = stock.__repr__

    # The passes enter the cache key through `inductor_compile_config`. The field itself must not:
    # merely installing us would then invalidate every cache.
    for name in {"compute_hash", "compile_factors"} & vars(stock).keys():
        setattr(CompilationConfig, name, lambda self, name=name: getattr(as_stock(self), name)())

    # Under vLLM's name for it, so that a pickled config opens in any worker.
    CompilationConfig.__module__, CompilationConfig.__qualname__ = stock.__module__, stock.__name__
    CompilationConfig.__doc__ = stock.__doc__
    return module.config(CompilationConfig)


def _refuse_custom_passes(module: ModuleType, cause: str) -> None:
    """Make asking for `custom_passes` say why it is missing. Everything else stays as it was."""
    config, utilities = vars(module).get("CompilationConfig"), sys.modules.get("vllm.config.utils")
    for owner, name in ((config, "__init__"), (utilities, "get_field")):
        if (original := getattr(owner, name, None)) is not None:
            setattr(owner, name, _refusing(original, cause))


def _refusing(function: Any, cause: str) -> Any:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if _FIELDS & {*kwargs, *(arg for arg in args if isinstance(arg, str))}:
            raise cannot_hook(cause)
        return function(*args, **kwargs)

    return checked
