"""Whole transformers models: one step as a CUDA graph, and `generate()` from end to end."""

import statistics
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import fusion_passes
from fusion_passes.testing.accuracy import relative_error
from fusion_passes.timing import capture, gpu_time
from tools import models
from tools.bench import sharing
from tools.bench.jobs import Job, Measurements, cpu_seconds, forget_kernels, row
from tools.bench.kernels import randn
from tools.bench.wall import wall_time_in_turns

PROMPT, NEW_TOKENS = 128, 128
HYBRID = "qwen3.5-4b"
FEW_LAYERS = 4
"""The depth for shapes that only have to show no loss. Compiling takes a time linear in it."""


def _model(name: str, layers: int | None, **changes: Any) -> Any:
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device("cuda"), sharing.shared_weights():
        config = models.config(name, layers)
        config.update(changes)
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _compile(function: Any, implementation: str) -> tuple[Any, Any]:
    """The compiled function, and our backend if that is what compiles it."""
    if implementation.startswith("ours"):
        backend = fusion_passes.backend(["all", *implementation.split()[1:]])
        return torch.compile(function, backend=backend, dynamic=False, fullgraph=True), backend
    options: dict[str, Any] = {"triton.enable_pdl": implementation.endswith("with PDL")}
    if implementation.startswith("max-autotune"):
        options |= torch._inductor.list_mode_options("max-autotune-no-cudagraphs")
        torch._inductor.config.compile_threads = 4
    return torch.compile(function, options=options, dynamic=False, fullgraph=True), None


def _step(
    model: Any, label: str, implementation: str, batch: int, tokens: int, prompt: int = PROMPT
) -> Measurements:
    """One forward pass of `tokens` tokens on a `StaticCache`, after `prompt` tokens."""
    from transformers import StaticCache

    others = torch.cuda.memory_allocated() - sum(p.nbytes for p in model.parameters())
    slots = prompt + tokens if tokens > 1 else max(1024 if batch <= 8 else 256, prompt + 128)
    cache = StaticCache(model.config, max_cache_len=slots)
    ids = torch.randint(1000, (batch, prompt + tokens), device="cuda")
    given = {"past_key_values": cache, "logits_to_keep": 1}
    if model.config.model_type == "bloom":  # Its ALiBi has as many keys as the mask.
        given["attention_mask"] = ids.new_ones(batch, slots)
    for piece in ids[:, :prompt].split(1024, 1):
        model(piece, **given)
    ids = ids[:, prompt:].clone()
    lengths = [layer.cumulative_length for layer in cache.layers if hasattr(layer, "keys")]
    states = [
        (state, state.clone())
        for layer in cache.layers
        for kind in ("conv_states", "recurrent_states")
        for state in getattr(layer, kind, {}).values()
    ]

    def rewind() -> None:
        torch._foreach_zero_(lengths)
        torch._foreach_add_(lengths, prompt)
        for state, old in states:
            state.copy_(old)

    def forward(ids: Tensor) -> Tensor:
        return model(ids, **given).logits

    def run() -> Tensor:
        if tokens > 1:
            rewind()
        return compiled(ids)

    expected = forward(ids)
    rewind()
    compiled, backend = _compile(forward, implementation)
    started = cpu_seconds()
    logits = run()
    compile_seconds = cpu_seconds() - started
    error = relative_error(logits, expected)
    # A near tie in a router gives a token other experts, so there only a majority can be judged.
    is_routed = model.config.model_type in (
        each["model_type"] for each in models.MOE_SHAPES.values()
    )
    judged = statistics.median(map(relative_error, logits, expected)) if is_routed else error
    assert judged < 0.1 or (is_routed and batch == 1), f"logits are {judged:.3f} away from eager's"
    del expected, logits
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    run()
    peak = torch.cuda.max_memory_allocated() - others
    graph = capture(run)
    yield None

    case = f"transformers {label}, " + (f"batch {batch}" if tokens == 1 else f"prefill {tokens}")
    case += f" at {prompt}" * (prompt != PROMPT)
    yield row(case, "GPU us", implementation, gpu_time(graph.replay, samples=41))
    rewind()
    wall = yield from wall_time_in_turns(run, samples=4)
    yield row(case, "wall us without CUDA graphs", implementation, wall)
    yield row(case, "peak MB", implementation, peak / 1e6)
    yield row(case, "error against eager", implementation, error)
    yield row(case, "compile s", implementation, compile_seconds)
    if backend is not None:
        yield row(case, "s in our passes", implementation, backend.pipeline.seconds)


def decode(name: str, implementation: str) -> Measurements:
    if implementation in ("inductor", "ours"):
        forget_kernels()
    yield from _step(_model(name, None), name, implementation, batch=1, tokens=1)


def _together(steps: list[Measurements]) -> Measurements:
    for step in steps:
        next(step)
    yield None
    for step in steps:
        yield from step


def other_shapes(name: str, implementation: str) -> Measurements:
    model, label = _model(name, FEW_LAYERS), f"{name} ({FEW_LAYERS} layers)"
    shapes = [(8, 1), (64, 1), (256, 1), (1, 2048), (1, 1, 8192), (8, 1, 8192)]
    return _together([_step(model, label, implementation, *shape) for shape in shapes])


def other_families(name: str, implementation: str) -> Measurements:
    model = _model(name, 2, vocab_size=1024, vocab_size_per_layer_input=1024)
    shapes, label = [(1, 1), (8, 1), (1, 512)], f"{name} (2 layers)"
    return _together([_step(model, label, implementation, *shape) for shape in shapes])


def latent_layers(implementation: str) -> Measurements:
    model, shapes = _model("deepseek-v3", 2), [(1, 1), (8, 1), (1, 16), (1, 1024)]
    label = "deepseek-v3 (2 layers)"
    return _together([_step(model, label, implementation, *shape) for shape in shapes])


def mixture_layers(name: str, implementation: str) -> Measurements:
    """`generate()` decodes with batched products and prefills with grouped ones."""
    model, steps = _model(name, 1, vocab_size=1024), []
    for spelling, shape in (
        ("batched_mm", (1, 1)),
        ("grouped_mm", (32, 1)),
        ("grouped_mm", (1, 512)),
    ):
        label = f"{name} (1 layer of experts, {spelling})"
        steps.append(_with_experts(model, spelling, _step(model, label, implementation, *shape)))
    return _together(steps)


def _with_experts(model: Any, spelling: str, step: Measurements) -> Measurements:
    model.set_experts_implementation(spelling)
    for measurement in step:
        yield measurement
        model.set_experts_implementation(spelling)  # Other steps share the model.


@dataclass
class _OneState:
    """MiniMax's cache, for one layer."""

    state: Tensor

    def get_linear_cache(self, layer: int) -> Tensor:
        return self.state

    def set_linear_cache(self, layer: int, state: Tensor) -> None:
        self.state = state


def lightning_layer(implementation: str) -> Measurements:
    """A decode step of one attention layer of MiniMax-Text-01, with its projections."""
    from transformers.models.minimax import modeling_minimax as minimax

    config = minimax.MiniMaxConfig(hidden_size=6144, num_attention_heads=64, head_dim=128)
    with torch.device("cuda"):
        layer = minimax.MiniMaxLightningAttention(config, 0).bfloat16()

    def forward(x: Tensor, state: Tensor) -> Any:
        return layer(x, None, None, _OneState(state))

    def step(batch: int) -> Measurements:
        inputs = randn(batch, 1, 6144), randn(batch, 64, 128, 128)
        compiled, _ = _compile(forward, implementation)
        for result, expected in zip(compiled(*inputs), forward(*inputs), strict=True):
            assert relative_error(result, expected) < 0.02
        graph = capture(lambda: compiled(*inputs))
        yield None
        case = f"transformers minimax (1 lightning layer), batch {batch}"
        yield row(case, "GPU us", implementation, gpu_time(graph.replay, samples=41))

    return _together([step(batch) for batch in (1, 8, 64)])


def generate(name: str, implementation: str) -> Measurements:
    from transformers import CompileConfig

    model = _model(name, None)
    ids = torch.randint(1000, (1, PROMPT), device="cuda")
    config = CompileConfig(
        backend="fusion_passes" if implementation == "ours" else "inductor", mode="reduce-overhead"
    )

    def run() -> None:
        model.generate(
            ids, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False,
            cache_implementation="static", compile_config=config, pad_token_id=0,
        )  # fmt: skip

    run()
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    yield None
    timing = (yield from wall_time_in_turns(run, samples=1, rounds=5)).per(NEW_TOKENS)
    yield row(f"transformers {name}, generate()", "wall us a token", implementation, timing)


def jobs() -> list[Job]:
    def each_side(function: Any, gigabytes: float, *others: str, **given: str) -> list[Job]:
        rivalry = " ".join([function.__name__, *given.values()])
        return [
            Job(function, given | {"implementation": side}, gigabytes, rivalry)
            for side in (*others, "inductor", "ours")
        ]

    found = each_side(latent_layers, 12) + each_side(lightning_layer, 3)
    for name in models.HEADLINE:
        whole = sharing.gigabytes(name) + 1.5
        found += each_side(decode, whole, "max-autotune", "max-autotune with PDL", name=name)
        found += each_side(other_shapes, 9, name=name) + each_side(generate, whole, name=name)
    found += each_side(decode, sharing.gigabytes(HYBRID) + 1.5, name=HYBRID)
    for name in ("qwen3-30b-a3b", "gpt-oss-20b"):
        found += each_side(mixture_layers, 8, name=name)
    for name in models.OTHER_SHAPES:
        found += each_side(other_families, 2, name=name)
    return found
