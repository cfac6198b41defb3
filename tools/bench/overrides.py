"""Each override against what it replaces, called as vLLM calls it: in a CUDA graph, and eagerly."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

import fusion_kernels
from fusion_passes.timing import wall_samples
from fusion_passes.vllm.timing import generator, randomise_weights
from tools import models
from tools.bench.engines import PROMPT, engine_options
from tools.bench.jobs import Job, Measurements, Row, row
from tools.bench.kernels import time_calls
from tools.bench.wall import side_by_side
from tools.vllm_ops import Case, Cases, assert_same, outcome

TOKENS = (1, 32, 512, 4096)
_SIDES, _CALLS = ("vLLM", "ours"), 25
_LAYERS = {
    "qwen3-30b-a3b": {"attention": "Attention", "moe": "MoERunner"},
    "deepseek-v2-lite": {"mla_decode": "MLAAttention"},
}


def _eagerly(call: Callable[[], Any]) -> float:
    """The longer of the host's time and the GPU's, for each of a run of calls."""
    return min(wall_samples(lambda: all(call() is not ... for _ in range(_CALLS)), 2)) / _CALLS


@contextlib.contextmanager
def _implementation(name: str, override: str) -> Iterator[None]:
    from fusion_passes.vllm import overrides

    if name == "ours":
        assert overrides.apply([override], force=True).replaced
    yield
    overrides.undo()


def _wall_rows(label: str, measure: Callable[[str], float], rounds: int = 8) -> list[Row]:
    return [row(label, "wall us", *each) for each in side_by_side(measure, _SIDES, rounds).items()]


def _time_case(pair: dict[str, Case], implementation: str) -> float:
    case = pair[implementation]
    with _implementation(implementation, case.override):
        return _eagerly(functools.partial(case.call, *case.inputs))


def eager_ops(part: int, parts: int) -> Measurements:
    from vllm import ir
    from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config

    config = VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["all"]))
    config.kernel_config.ir_op_priority.set_default()
    ir.set_default_torch_wrap(False)  # As in a worker whose model is not compiled.
    fusion_kernels.set_pdl(False)  # In a run of one kernel it would flatter ours.
    work = []
    for name in Cases.names()[part::parts]:
        for tokens in TOKENS:
            pair, results = dict[str, Case](), []
            for implementation in _SIDES:
                override = pair["vLLM"].override if pair else ""
                with _implementation(implementation, override), set_current_vllm_config(config):
                    case = pair[implementation] = getattr(Cases(tokens, "cuda"), name)()
                    results.append(outcome(case, case.call) if tokens <= 512 else [])
                    case.call(*case.inputs)
            assert_same(results[1], results[0], f"{name} at {tokens} tokens")
            work.append((f"override {name}, {tokens} tokens", pair))
    yield None
    for label, pair in work:
        for implementation, case in pair.items():
            with _implementation(implementation, case.override):
                yield row(label, "GPU us", implementation, time_calls(case.call, [case.inputs]))
        yield from _wall_rows(label, functools.partial(_time_case, pair))


def eager_model(name: str) -> Measurements:
    """The overrides that go by layer, inside a decode step; then steps with the default set."""
    from vllm import LLM

    from fusion_passes.vllm import overrides

    depth = 2 if name in models.LATENT_SHAPES else 4
    options = engine_options(name, "default", layers=depth)
    options |= {"enforce_eager": True, "max_num_batched_tokens": 4096}
    options["compilation_config"] = {"custom_overrides": ["all"]}
    randomise_weights()
    cache_bytes = models.cache_bytes(name) * 2**14
    llm = LLM(**options, kv_cache_memory_bytes=cache_bytes, gpu_memory_utilization=0.01)
    generate, config = generator(llm), llm.collective_rpc(lambda worker: [worker.vllm_config])[0][0]
    layers = config.compilation_config.static_forward_context.values()

    def choose(implementation: str, names: list[str]) -> None:
        overrides.undo()
        overrides.apply(names if implementation == "ours" else [], config=config)

    for implementation in _SIDES:
        choose(implementation, ["all"])
        for batch in (1, 32):
            generate(batch, PROMPT, 3)
    yield None

    rows: list[Row] = []

    def time_layer(override: str, batch: int, layer: Any, args: Any, kwargs: Any) -> None:
        def measure(implementation: str) -> float:
            choose(implementation, [override])
            return _eagerly(functools.partial(layer.forward, *args, **kwargs))

        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor)]
        if len(tensors[0]) == batch and not rows:
            rows.extend(_wall_rows(f"override {override}, {batch} tokens", measure))

    def time_step(batch: int, implementation: str) -> float:
        choose(implementation, ["all"])
        return wall_samples(functools.partial(generate, batch, 4, 24), 1)[0] / 24

    for batch in (1, 32):
        for override, kind in _LAYERS[name].items():
            layer = next(each for each in layers if type(each).__name__ == kind)
            hook = functools.partial(time_layer, override, batch)
            with layer.register_forward_pre_hook(hook, with_kwargs=True):
                generate(batch, PROMPT, 4)
            yield from rows
            rows.clear()
        label = f"eager {name} ({depth} layers), batch {batch}"
        yield from _wall_rows(label, functools.partial(time_step, batch), rounds=6)


def jobs() -> list[Job]:
    parts = [Job(eager_ops, {"part": part, "parts": 2}, 8) for part in range(2)]
    return parts + [Job(eager_model, {"name": name}, 9) for name in _LAYERS]
