"""Keeping vLLM's warm-up within the length of a request.

vLLM runs the largest batch of each range of tokens that has no CUDA graph, which our second range
may be. Release 0.26 deals those tokens out without regard to `max_model_len`, and its attention
then reads past the block table.
"""

from typing import Any

from fusion_passes.vllm.hooks.workers import stand_in


def fitting(tokens: int, most_requests: int, longest: int) -> int:
    """`tokens`, or fewer if a request would get too many. The last one gets the remainder."""
    requests = max(min(tokens, most_requests), 1)
    each, rest = divmod(tokens, requests)
    return tokens if each + rest <= longest else requests * min(each, longest)


def limit(runner: Any, config: Any) -> None:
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

    stand_in(runner, "_dummy_run", dummy_run)
