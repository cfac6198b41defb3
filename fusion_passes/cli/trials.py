"""What each process of `fusion-passes tune` runs: a model's decode steps, in either host."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import fusion_passes
from fusion_kernels.cards import tuning_file
from fusion_kernels.cards.card import Card
from fusion_kernels.cards.verdicts import Verdict
from fusion_passes.cli import bench_engine
from fusion_passes.cli.bench import as_checkpoint, compiled_step, prefilled, step_timer
from fusion_passes.cli.models import Source, random_ids
from fusion_passes.cli.outcome import gist, is_out_of_memory
from fusion_passes.cli.quantisation import Quantisation
from fusion_passes.cli.ranks import Rank
from fusion_passes.tuning.processes import Turn
from fusion_passes.tuning.settle import Steps

CONTEXT = 128
_CHECKED_STEPS = 5
_CHECKED_COLUMNS = 2048
_TURNS = 3
"""The processes alternate, so that none is timed only while the clocks rise."""
_SAMPLES = 7


@dataclass
class Job:
    model: str
    trusted: bool
    layers: int
    ranks: int
    host: str
    dtype: str
    batches: list[int]
    card: Card
    verdicts: Sequence[Verdict] | None = None
    """`None` runs the host without the passes."""
    device: str = "cuda"
    environment: dict[str, str] = field(default_factory=dict)

    def __call__(self, turn: Turn) -> Steps:
        os.environ.update(self.environment)
        trial = tuning_file.Trial(self.verdicts or ())
        steps, tuning_file.trials[self.card.arch] = Steps(asked=trial.asked), trial
        # A graph from a cache would ask no question, and force would not hear the answers.
        os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"
        os.environ.pop("FUSION_PASSES_FORCE", None)
        torch._inductor.config.fx_graph_cache = False
        torch._functorch.config.enable_autograd_cache = False
        torch._inductor.config.compile_threads = 1  # The other processes have the other cores.
        try:
            source = Source(self.model, self.trusted)
            if self.host == "vllm":
                with as_checkpoint(source, self.layers) as folder:
                    self._in_vllm(folder, steps, turn)
            else:
                self._in_transformers(source, steps, turn)
        except Exception as error:  # What was asked until then says which op to try without.
            steps.failure = f"{type(error).__name__}: {gist(error)}"
            steps.lacks_memory = is_out_of_memory(error)
        return steps

    @torch.no_grad()
    def _in_transformers(self, source: Source, steps: Steps, turn: Turn) -> None:
        dtype = getattr(torch, self.dtype)
        if self.ranks > 1:
            Rank(source, self.ranks, dtype)
        model = source.build(self.device, dtype, self.layers)
        if (quantisation := Quantisation(source.quantisation, self.card)).method == "torchao":
            quantisation.quantise_with_torchao(model)
        backend = "inductor" if self.verdicts is None else fusion_passes.backend()

        def logits(step: Callable[[Tensor], Tensor], batch: int) -> Tensor:
            return _sample([step(x) for x in random_ids(model, batch, _CHECKED_STEPS).split(1, 1)])

        for batch in self.batches:
            step = compiled_step(model, backend, batch, CONTEXT)
            steps.logits[batch] = logits(step, batch)
            ids = random_ids(model, batch, 1)
            steps.us[batch] = _in_turns(turn, functools.partial(step_timer(step, ids), _SAMPLES))
        if self.verdicts is None:
            _nudge(model.get_input_embeddings().weight)
            for batch in self.batches:
                step = functools.partial(prefilled(model, batch, CONTEXT).step, model)
                steps.nudged[batch] = logits(step, batch)

    def _in_vllm(self, folder: str, steps: Steps, turn: Turn) -> None:
        given = {"model": folder, "dtype": self.dtype, "trust_remote_code": self.trusted}
        engine = bench_engine.Engine(
            given, [] if self.verdicts is None else ["all"], self.batches, CONTEXT, telling=True
        )
        (model,) = engine.llm.collective_rpc(lambda worker: worker.get_model())
        for batch in self.batches:
            steps.logits[batch] = _decoded_logits(engine.llm, model, batch)
            steps.us[batch] = _in_turns(turn, functools.partial(engine.step_time, batch))
        if self.verdicts is None:
            for table in _embeddings(model):
                _nudge(table)
            steps.nudged = {n: _decoded_logits(engine.llm, model, n) for n in self.batches}


def _in_turns(turn: Turn, time: Callable[[], float]) -> float:
    times = []
    for _ in range(_TURNS):
        with turn():
            times.append(time())
    return min(times)


def _sample(steps: list[Tensor]) -> Tensor:
    """A row for each token. Some models rule tokens out with -inf."""
    rows = torch.cat([each.flatten(0, -2) for each in steps])
    columns = rows[:, :: -(-rows.shape[1] // _CHECKED_COLUMNS)].float().cpu().contiguous()
    return columns.masked_fill(columns.isneginf(), 0)


def _nudge(table: Tensor) -> None:
    torch.manual_seed(1)
    for rows in table.data.split(4096):
        rows += rows * torch.randn_like(rows) * torch.finfo(rows.dtype).eps


def _embeddings(model: Any) -> list[Tensor]:
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    return [each.weight for each in model.modules() if type(each) is VocabParallelEmbedding]


def _decoded_logits(llm: Any, model: Any, batch: int) -> Tensor:
    """Every engine gets the same prompts, and is made to choose the same tokens."""
    from vllm import SamplingParams

    seen, compute = [], model.compute_logits

    def record(*args: Any, **kwargs: Any) -> Tensor:
        seen.append(_sample([logits := compute(*args, **kwargs)]))
        return logits

    size, rng = llm.model_config.get_vocab_size(), torch.Generator().manual_seed(0)
    prompts = torch.randint(size, (batch, CONTEXT), generator=rng).tolist()
    common = {"temperature": 0, "max_tokens": _CHECKED_STEPS + 1, "ignore_eos": True}
    sampling = [SamplingParams(logit_bias={x[0]: 100}, detokenize=False, **common) for x in prompts]
    model.compute_logits = record
    try:
        llm.generate([{"prompt_token_ids": x} for x in prompts], sampling, use_tqdm=False)
    finally:
        model.compute_logits = compute
    return torch.cat(seen[1:])  # The first is the prefill's.
