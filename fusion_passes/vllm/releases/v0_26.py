"""Repairs of vLLM 0.26's bugs. `releases.repair` finds them by name."""

import contextlib
from collections.abc import Iterator
from typing import Any


def latent_metadata(metadata: Any) -> None:
    """Keep the cached tokens of every prefill.

    vLLM takes it that the prefills with cached tokens come first, and drops the cached tokens of
    any others. But its V2 model runner orders them by length.
    """
    if context := metadata.prefill and metadata.prefill.chunked_context:
        context.prefill_tokens_with_context = None


def fitting(tokens: int, most_requests: int, longest: int) -> int:
    """`tokens`, or fewer if a request would get too many. The last one gets the remainder."""
    requests = max(min(tokens, most_requests), 1)
    each, rest = divmod(tokens, requests)
    return tokens if each + rest <= longest else requests * min(each, longest)


@contextlib.contextmanager
def no_drafts(runner: Any) -> Iterator[None]:
    """Warm up the step in which no request has drafts, for which Mamba2 has other kernels.

    With speculation on, the first model runner's made-up batches always have them.
    """
    settings = runner.speculative_config
    if not hasattr(runner, "speculator"):  # As the second has.
        runner.speculative_config = None
    try:
        yield
    finally:
        runner.speculative_config = settings


def warm_up(runner: Any, config: Any) -> None:
    """Keep the warm-up within the length of a request.

    vLLM runs the largest batch of each range of tokens that has no CUDA graph, which our second
    range may be. It deals those tokens out without regard to `max_model_len`, and its attention
    then reads past the block table.
    """
    compilation = config.compilation_config
    captured = compilation.cudagraph_capture_sizes or ()
    ends = {each.end for each in compilation.get_compile_ranges()}.difference(captured)
    bounds = config.scheduler_config.max_num_seqs, config.model_config.max_model_len
    if all(fitting(end, *bounds) == end for end in ends):
        return
    theirs = runner._dummy_run

    def dummy_run(num_tokens: int, *args: Any, **kwargs: Any) -> Any:
        if num_tokens in ends and not kwargs.get("is_profile"):
            num_tokens = fitting(num_tokens, *bounds)
        return theirs(num_tokens, *args, **kwargs)

    runner._dummy_run = dummy_run
