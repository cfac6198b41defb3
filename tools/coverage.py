"""Try every causal language model of transformers at a tiny size, with every rewrite forced.

    python -m tools.coverage [MODEL_TYPE ...]

It updates `tools/results/coverage.jsonl` and the tables of `docs/models.md`, and fails if the
passes crash on a model or change its logits.
"""

import argparse
import contextlib
import json
import multiprocessing
import re
import signal
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers

from fusion_passes.cli.comparison import Comparison
from fusion_passes.cli.models import vary_vectors
from fusion_passes.cli.outcome import gist
from fusion_passes.selection import PASS_NAMES
from fusion_passes.testing import RecordingBackend

ROOT = Path(__file__).parents[1]
RESULTS, PAGE = ROOT / "tools/results/coverage.jsonl", ROOT / "docs/models.md"
_SECONDS, _MAX_WEIGHTS = 150, 20e6
_ROUNDS = 8
"""In a tiny recurrent layer one token can magnify rounding tenfold, and the state carries it on."""
_UNSEEN = ("norm_quant", "activation_quant", "quant_matmul", "sampling")
# A setting whose name matches becomes at most so large. The first match counts.
_LIMITS = {
    r"vocab_size\w*": 512,
    r"(hidden_size|n_embd|d_model|emb_dim|embed_dim|embedding_size)": 64,
    r"(word_embed_proj_dim|lru_width)": 64,
    r"(num_(hidden|decoder|encoder)_layers|n_layers?|(num|decoder|encoder)_layers)": 2,
    r"linear_num_key_heads": 2,
    r"(num_heads|n_heads?|(num|decoder|encoder)_attention_heads|\w*num_(key|value)_heads)": 4,
    r"\w*(key_value|kv)_heads": 2,
    r"(qk_rope_head_dim|rotary_dim)": 8,
    r"(\w*head_dim|kv_channels|hidden_size_per_layer_input)": 16,
    r"\w*(d_state|state_size|chunk_size)": 16,
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size|n_inner|d_inner|dff|d_ff|lora_rank)\w*": 32,
    r"(num_experts_per_tok|moe_topk|moe_k|top_k_experts)": 2,
    r"(\w*num_(local_)?experts|n_routed_experts|zero_expert_num)": 4,
    r"(n_group|topk_group|first_k_dense_replace|\w*n_groups|moe_layer_start_index)": 1,
    r"(max_position_embeddings|n_positions)": 512,
    r"num_kv_shared_layers": 0,
}
_NEEDED = {"head_dim": 16, "num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_HYBRID = {"layers_block_type": ["mamba", "hybrid"], "mamba_headdim": 16, "n_mamba_heads": 8}
# What the rules above leave inconsistent.
_SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 8},
    "nemotron": {"num_key_value_heads": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xmod": {"default_language": "en_XX"},
    "zamba2": _HYBRID,
}


def _tiny(kind: Any, defaults: Any) -> Any:
    settings: dict[str, Any] = {}
    for name, given in vars(defaults).items():
        limit = next((n for pattern, n in _LIMITS.items() if re.fullmatch(pattern, name)), None)
        if limit is not None and type(given) is int:
            settings[name] = min(given, limit)
        elif given is None and name in _NEEDED:
            settings[name] = _NEEDED[name]
        elif isinstance(given, transformers.PretrainedConfig):
            settings[name] = _tiny(type(given), given).to_dict()
        elif name.endswith("_token_id") and type(given) is int:
            settings[name] = given % 256
        elif name == "layer_types" and given:  # One of each kind, where there are two.
            settings[name] = ([*dict.fromkeys(given)] * 2)[:2]
        elif name == "mrope_section" or name == "is_decoder":
            settings[name] = given or name == "is_decoder"
    if "kv_lora_rank" in settings:
        settings |= {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 24}
    heads = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_ssm": 128, "mamba_num_heads": 8}
    settings |= {name: n for name, n in heads.items() if getattr(defaults, name, None) is not None}
    settings |= _SPECIAL.get(kind.model_type, {})
    return kind(
        **settings, **({"initializer_range": 0.1} if hasattr(defaults, "initializer_range") else {})
    )


def _build(model_type: str) -> Any:
    kind, auto = transformers.CONFIG_MAPPING[model_type], transformers.AutoModelForCausalLM
    config = _tiny(kind, kind())
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > _MAX_WEIGHTS:
            raise ValueError("it is still too large")
    torch.manual_seed(0)
    vary_vectors(model := auto.from_config(config, dtype=torch.bfloat16).eval())
    return model


def _out_of_time(*unused: Any) -> None:
    raise SystemExit(f"no result in {_SECONDS} s")


def attempt(model_type: str) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    signal.signal(signal.SIGALRM, _out_of_time)
    signal.alarm(_SECONDS)
    row: dict[str, Any] = {"model": model_type, "with": transformers.__version__}
    try:
        comparison = Comparison(_build(model_type), prompt=9, decodes=1, rounds=_ROUNDS)
    except (Exception, SystemExit) as error:
        return row | {"result": "does not build", "detail": gist(error)[:100]}
    backend = RecordingBackend()
    try:
        agrees = all(each.agrees for each in comparison.errors(backend))
    except SystemExit as error:
        return row | {"result": "too slow to trace", "detail": str(error)}
    except Exception as error:
        row |= {"result": "CRASH", "detail": gist(error)[:200]}
        with contextlib.suppress(Exception, SystemExit):
            comparison.errors(RecordingBackend([]))
            return row
        return row | {"result": "does not compile"}
    result = "agrees" if agrees else "WRONG"
    if not agrees and not all(each.agrees for each in comparison.errors(RecordingBackend([]))):
        result = "differs without the passes too"
    misses = sorted(f"{name}: {reason}" for name, reason in backend.reasons)
    return row | {"result": result, "counts": backend.report.counts, "misses": misses}


def load() -> dict[str, Any]:
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    return {row["model"]: row for row in map(json.loads, lines)}


def render(page: str, rows: list[dict[str, Any]]) -> str:
    def table(header: list[str], body: list[list[Any]]) -> list[str]:
        return [
            f"| {' | '.join(map(str, cells))} |" for cells in (header, ["---"] * len(header), *body)
        ]

    ran, names = (
        [row for row in rows if "counts" in row],
        [n for n in PASS_NAMES if n not in _UNSEEN],
    )
    misses = Counter(miss for row in ran for miss in row["misses"])
    by_result = Counter(row["result"] for row in rows).most_common()
    others = {
        r: ", ".join(row["model"] for row in rows if row["result"] == r) for r, _ in by_result
    }
    tables = {
        "results": table(
            ["Result", "Models", ""], [[r, n, others[r] * (r != "agrees")] for r, n in by_result]
        ),
        "misses": table(["Models", "Near miss"], [[n, miss] for miss, n in misses.most_common(10)]),
        "sites": table(
            ["", *names], [[r["model"], *(r["counts"].get(n, "") for n in names)] for r in ran]
        ),
    }
    return re.sub(
        r"(<!-- table: (\w+) -->).*?<!-- end -->",
        lambda match: "\n".join([match[1], *tables[match[2]], "<!-- end -->"]), page, flags=re.S,
    )  # fmt: skip


def main() -> None:
    known = list(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    parser = argparse.ArgumentParser(prog="python -m tools.coverage", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL_TYPE", help="default: all")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.models) - set(known):
        parser.error(f"transformers has no causal language model {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()
    rows = {name: row for name, row in load().items() if name in known}
    # Each model is tried in a fork of a process in which the compiler has run once.
    torch.set_num_threads(1)
    attempt("llama")
    signal.alarm(0)
    with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
        for row in pool.imap_unordered(attempt, options.models or known):
            print(row["model"], row["result"], row.get("detail", ""), sep=": ", flush=True)
            rows[row["model"]] = row
            RESULTS.write_text("".join(json.dumps(rows[name]) + "\n" for name in sorted(rows)))
    PAGE.write_text(render(PAGE.read_text(), list(load().values())))
    if failed := [name for name, row in rows.items() if row["result"].isupper()]:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
