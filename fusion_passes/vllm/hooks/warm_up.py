"""Steps that we add to vLLM's warm-up, so that no kernel is first compiled during a request.

vLLM runs only the batches that it captures and the largest. Our kernels are chosen by the number of
tokens, and which of them a model needs shows only when it runs. So it runs once more for each
number that can come outside a CUDA graph, and at which a kernel may differ.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from fusion_kernels.cards.problem import DECODE_TOKENS
from fusion_kernels.runtime.op import expect_tokens
from fusion_passes.vllm import releases
from fusion_passes.vllm.inductor_pass import logger
from fusion_passes.vllm.takeovers.lightning import Lightning

SETTLED = 513
"""From so many tokens on, no launch setting changes."""
_REQUESTS = 1, 2, 16
"""One of each kind of integer that Triton tells apart."""


def token_counts(ranges: Iterable[tuple[int, int]], padded: int) -> set[int]:
    """For graphs that serve these ranges, when batches of up to `padded` tokens are captured."""
    counts = set()
    for start, end in ranges:
        if (first := max(start, padded + 1)) <= end:
            last = min(end, max(first, SETTLED))
            between = (n for n in range(first, last) if n <= DECODE_TOKENS or n.bit_count() == 1)
            counts |= {first, *between, last}
    return counts


def is_wanted(worker: Any, config: Any) -> bool:
    """A rank that joins an elastic engine would take our steps without the others."""
    is_off = not getattr(config.kernel_config, "enable_jit_warmup", True)
    is_elastic = getattr(config.parallel_config, "enable_elastic_ep", False)
    return worker.device.type == "cuda" and not is_off and not is_elastic


class WarmUp:
    """Its steps depend on the config alone, since the ranks of an engine take them together."""

    def __init__(self, worker: Any, config: Any) -> None:
        self.worker, self.config = worker, config
        model, compilation = config.model_config, config.compilation_config
        self.mode = compilation.cudagraph_mode
        self.captured = (self.mode and compilation.cudagraph_capture_sizes) or ()
        self.has_mixers = model.is_hybrid or model.is_attention_free
        scheduler = config.scheduler_config
        self.requests, self.longest = scheduler.max_num_seqs, model.max_model_len
        self.most = min(scheduler.max_num_batched_tokens, self.requests * self.longest)

    def counts(self) -> set[int]:
        largest = max(self.captured, default=0)
        ranges = [(x.start, x.end) for x in self.config.compilation_config.get_compile_ranges()]
        # Without piecewise graphs, a batch that has no full graph keeps its own size.
        padded = largest if self.mode.has_piecewise_cudagraphs() else 0
        counts = token_counts(ranges or [(1, self.most)], padded)
        if self.has_mixers:  # Between the pieces nothing is padded, and its tables lie elsewhere.
            counts |= {1, 2, min(largest + 1, self.requests)}
        return counts

    @contextlib.contextmanager
    def around_takeovers(self) -> Iterator[None]:
        counts, model = self.counts(), self.config.model_config
        expect_tokens(n for n in {*self.captured, *counts} if n <= DECODE_TOKENS)
        if self.mode.has_full_cudagraphs() and (self.has_mixers or model.use_mla):
            # vLLM keeps the decodes of a mixed batch. Captured decodes would compile their kernels.
            self._run(n for n in _REQUESTS if n <= self.requests)
        yield
        self._run(counts)
        layers = self.config.compilation_config.static_forward_context.values()
        if any(map(Lightning().serves, layers)):  # The one mixer whose prefills are ours.
            self._run([min(SETTLED, self.longest - 1)], is_mixed=True)

    def _run(self, counts: Iterable[int], is_mixed: bool = False) -> None:
        fitting = releases.repair("fitting")
        sizes = {min(n, self.most) for n in counts}
        sizes = {fitting(n, self.requests, self.longest) or n for n in sizes}
        try:
            for tokens in sorted(sizes, reverse=True):
                self._step(tokens, is_mixed)
        except Exception as error:
            message = "fusion-passes: kernels may be compiled during requests: warming up raised %r"
            logger.warning(message, error)

    def _step(self, tokens: int, is_mixed: bool) -> None:
        """The first model runner leaves attention out unless told. The second always runs it."""
        is_decode = tokens <= min(self.requests, self.longest) and not is_mixed
        attends = is_decode and (self.has_mixers or self.mode.has_full_cudagraphs())
        self.worker.model_runner._dummy_run(
            tokens,
            cudagraph_runtime_mode=type(self.mode).NONE,
            force_attention=attends or is_mixed,
            create_mixed_batch=is_mixed,
            uniform_decode=attends and self.config.speculative_config is None,
            skip_eplb=True,
        )
