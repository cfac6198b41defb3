"""Starting the process in which vLLM takes the CPU for a card. What it patches cannot be undone."""

import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from fusion_kernels.cards.card import Card
from fusion_passes.cli.models import stored_config
from fusion_passes.cli.outcome import Answer, Exit, Failure

_PLUGIN = "fusion_passes_explain"


def explain(options: Any, card: Card) -> Answer:
    if importlib.util.find_spec("vllm") is None:
        raise Failure("--host vllm needs vLLM, which is not installed", Exit.UNAVAILABLE)
    if not card.capability:
        raise Failure(f"--host vllm knows vLLM's choices only for NVIDIA's cards, not {card.arch}")
    stored_config(options.model)  # Its faults need not wait for vLLM's imports.
    with tempfile.TemporaryDirectory(prefix="fusion_passes_") as name:
        job, result = Path(name, "job"), Path(name, "result")
        job.write_bytes(pickle.dumps((options, card)))
        _offer_platform(Path(name))
        # Our own path, without the working directory: that may be a model's, with code in it.
        start = f"import sys; sys.path[:] = {[name, *sys.path]!r}; import {__package__}.child as c"
        command = [sys.executable, "-c", f"{start}; c.main()", str(job), str(result)]
        code = subprocess.run(command, env=_environment(name, options)).returncode
        if not result.exists():
            if code == -9:
                raise Failure("vLLM's process was killed: out of memory?", Exit.UNAVAILABLE)
            raise Failure(f"vLLM's process ended with exit code {code}", Exit.FAILED)
        outcome = pickle.loads(result.read_bytes())
    if isinstance(outcome, Failure):
        raise outcome
    return outcome


def platform() -> str:
    return f"{__package__}.card_platform.CardPlatform"


def _offer_platform(folder: Path) -> None:
    """As a plugin that only a process with `folder` on its path finds."""
    (package := folder / f"{_PLUGIN}-0.dist-info").mkdir()
    (package / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_PLUGIN}\nVersion: 0\n")
    entry = f"[vllm.platform_plugins]\n{_PLUGIN} = {__name__}:platform\n"
    (package / "entry_points.txt").write_text(entry)


def _environment(folder: str, options: Any) -> dict[str, str]:
    given = dict(os.environ)
    if "VLLM_PLUGINS" in given:
        given["VLLM_PLUGINS"] += f",fusion_passes,{_PLUGIN}"
    if options.force:
        given["FUSION_PASSES_FORCE"] = "1"
    return {
        "VLLM_LOGGING_LEVEL": "INFO" if options.traceback else "CRITICAL",
        **given,
        "TMPDIR": folder,
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CACHE_ROOT": folder,
        "VLLM_USE_AOT_COMPILE": "0",
        "VLLM_USE_MEGA_AOT_ARTIFACT": "0",
        "VLLM_USE_BYTECODE_HOOK": "0",
    }
