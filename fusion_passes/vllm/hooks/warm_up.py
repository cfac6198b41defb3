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
_MIXED = {"force_attention": True, "create_mixed_batch": True}
_DRAFTS = {"force_attention": True, "uniform_decode": True, "is_graph_capturing": True}
"""Nothing is captured. But only so does the first model runner give a delta net drafts."""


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

    def __init__(self, runner: Any, config: Any) -> None:
        self.runner, self.config, self.drafts = runner, config, config.num_speculative_tokens
        model, compilation = config.model_config, config.compilation_config
        self.mode = compilation.cudagraph_mode
        self.captured = (self.mode and compilation.cudagraph_capture_sizes) or ()
        self.largest = max(self.captured, default=0)
        self.has_mixers = model.is_hybrid or model.is_attention_free
        scheduler = config.scheduler_config
        self.requests, self.longest = scheduler.max_num_seqs, model.max_model_len
        self.most = min(scheduler.max_num_batched_tokens, self.requests * self.longest)

    def counts(self) -> set[int]:
        ranges = [(x.start, x.end) for x in self.config.compilation_config.get_compile_ranges()]
        # Without piecewise graphs, a batch that has no full graph keeps its own size.
        padded = self.largest if self.mode.has_piecewise_cudagraphs() else 0
        return token_counts(ranges or [(1, self.most)], padded) | self._mixers_counts()

    def _mixers_counts(self) -> set[int]:
        """Between the pieces nothing is padded. Past the graphs, a batch's tables lie elsewhere."""
        return {1, 2, min(self.largest + 1, self.requests)} if self.has_mixers else set()

    @contextlib.contextmanager
    def around_takeovers(self) -> Iterator[None]:
        counts, model = self.counts(), self.config.model_config
        expect_tokens(n for n in {*self.captured, *counts} if n <= DECODE_TOKENS)
        if self.mode.has_full_cudagraphs() and (self.has_mixers or model.use_mla):
            # vLLM keeps the decodes of a mixed batch. Captured decodes would compile their kernels.
            self._run(n for n in _REQUESTS if n <= self.requests)
            self._run_drafts()
        yield
        self._run(counts)
        self._run_drafts()
        if self.has_mixers and self.drafts:
            with releases.repair("no_drafts")(self.runner) or contextlib.nullcontext():
                self._run(self._mixers_counts())
        layers = self.config.compilation_config.static_forward_context.values()
        if any(map(Lightning().serves, layers)):  # The one mixer whose prefills are ours.
            self._run([min(SETTLED, self.longest - 1)], **_MIXED)

    def _run_drafts(self) -> None:
        if self.has_mixers and self.drafts:
            sizes = (n * (1 + self.drafts) for n in _REQUESTS if n <= self.requests)
            self._run((n for n in sizes if n <= self.largest), **_DRAFTS)

    def _run(self, counts: Iterable[int], **options: bool) -> None:
        fitting = releases.repair("fitting")
        sizes = {min(n, self.most) for n in counts}
        sizes = {fitting(n, self.requests, self.longest) or n for n in sizes}
        try:
            for tokens in sorted(sizes, reverse=True):
                self.runner._dummy_run(
                    tokens,
                    cudagraph_runtime_mode=type(self.mode).NONE,
                    skip_eplb=True,
                    **(options or self._options(tokens)),
                )
        except Exception as error:
            message = "fusion-passes: kernels may be compiled during requests: warming up raised %r"
            logger.warning(message, error)

    def _options(self, tokens: int) -> dict[str, bool]:
        """The first model runner leaves attention out unless told. The second always runs it."""
        is_decode = tokens <= min(self.requests, self.longest)
        attends = is_decode and (self.has_mixers or self.mode.has_full_cudagraphs())
        return {"force_attention": attends, "uniform_decode": attends and not self.drafts}
