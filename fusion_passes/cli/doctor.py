"""`fusion-passes doctor`: versions, the GPU, and whether each host is hooked."""

import os
import platform
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from fusion_passes.cli.outcome import Answer, Exit, cause_of, columns, gist, progress
from fusion_passes.vllm import releases

Finding = tuple[str, str]
"""`ok`, `note` or `fault`, and the facts."""

_PACKAGES = ("fusion-passes", "torch", "triton", "transformers", "vllm")
_TESTED = {"torch": ("2.11", "2.14", "2.16"), "transformers": ("5.17", "5.25", "5.27")}
_HOOK = "from vllm.config import CompilationConfig as C; C(custom_passes=['all'])"


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _gpu() -> Finding:
    import torch

    from fusion_kernels.cards.card import card_of
    from fusion_passes.testing import assert_accurate

    if not torch.cuda.is_available():
        return "note", "none: explain and verify work, and nothing is rewritten unless forced"
    card, x = card_of(torch.device("cuda")), torch.randn(4, 256, device="cuda").bfloat16()
    unfused, exact = (
        torch.nn.functional.rms_norm(each, (256,), eps=1e-6) for each in (x, x.double())
    )
    assert_accurate(torch.ops.fusion.rms_norm(x), unfused, exact)
    facts = f"{torch.cuda.get_device_name()} ({card.arch}); a kernel compiles and runs"
    return (
        ("ok", facts) if card.is_measured else ("note", f"{facts}; most passes are tuned for sm_90")
    )


def _backend() -> Finding:
    import torch

    if "fusion_passes" not in torch.compiler.list_backends():
        return (
            "fault",
            'backend="fusion_passes" is unknown to PyTorch; install the package with pip',
        )
    torch._dynamo.lookup_backend("fusion_passes")
    return "ok", 'torch.compile(backend="fusion_passes") is active'


def _release(package: str, advice: str) -> Finding:
    if (found := _version(package)) is None:
        return "note", f"{package} is not installed"
    if ".".join(found.split(".")[:2]) in _TESTED[package]:
        return "ok", f"the rules are tested with {package} {found}"
    tested = ", ".join(_TESTED[package])
    return "note", f"{package} {found} is untested (tested: {tested}); {advice}"


def _compiler() -> Finding:
    """Each release of torch brings its own Triton, whose Gluon dialect is still changing."""
    return _release("torch", "`fusion-passes verify MODEL` checks a model's results")


def _models() -> Finding:
    """Each release of transformers may spell a layer in a way that no rule reads."""
    return _release("transformers", "`fusion-passes explain MODEL` shows what is fused")


def _vllm() -> Finding:
    if _version("vllm") is None:
        return "note", "vLLM is not installed"
    if "fusion_passes" not in os.environ.get("VLLM_PLUGINS", "fusion_passes").split(","):
        return "fault", "VLLM_PLUGINS is set, and does not include fusion_passes"
    progress("Importing vLLM")
    environment = {**os.environ, "VLLM_NO_USAGE_STATS": "1"}
    done = subprocess.run(
        [sys.executable, "-c", _HOOK], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        return "fault", f"custom_passes is not accepted: {cause_of(done)}"
    if not releases.is_supported():
        return "note", f"custom_passes is active, but tested with {releases.IN_WORDS}"
    return "ok", "custom_passes and custom_overrides are active"


def _tuning() -> Finding:
    from fusion_kernels.cards import tuning_file
    from fusion_kernels.linear import config

    files = []
    for file in tuning_file.users_files():
        entries, verdicts = config.read_table(file), tuning_file.parse(file.read_bytes())[1]
        files.append(f"{file} ({len(entries)} entries, {len(verdicts)} verdicts)")
    return "ok", ", ".join(files) or f"no file in {tuning_file.users_folder()}"


def _switches() -> Finding:
    names = [n for n in os.environ if n.startswith("FUSION_PASSES_") or n == "TRITON_INTERPRET"]
    found = ", ".join(f"{name}={os.environ[name]}" for name in sorted(names))
    return ("note", found) if found else ("ok", "none set")


_CHECKS: dict[str, Callable[[], Finding]] = {
    "GPU": _gpu,
    "backend": _backend,
    "compiler": _compiler,
    "models": _models,
    "vLLM hook": _vllm,
    "tuning": _tuning,
    "variables": _switches,
}


def run(options: Any) -> Answer:
    versions = {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}
    checks = {}
    for name, check in _CHECKS.items():
        try:
            status, facts = check()
        except Exception as error:
            status, facts = "fault", gist(error)
        checks[name] = {"status": status, "detail": facts}
    rows = [[name, "", found or "not installed"] for name, found in versions.items()]
    rows += [[name, *each.values()] for name, each in checks.items()]
    is_sound = all(each["status"] != "fault" for each in checks.values())
    return Answer(
        columns(rows),
        {"versions": versions, "checks": checks},
        Exit.OK if is_sound else Exit.FAILED,
    )
