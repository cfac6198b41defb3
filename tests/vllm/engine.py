"""`python -m tests.vllm.engine JOB.json`: generate with vLLM, and write the results beside it."""

import json
import os
import sys
from pathlib import Path

from vllm import LLM, SamplingParams
from vllm.model_executor.models import registry

from tests.vllm import stand_ins


def main(path):
    job = json.loads(path.read_text())
    options, extra = job["options"], {}
    if os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") == "0":
        # To inspect the model's class, it would import everything again in another process.
        registry._run_in_subprocess = lambda function: function()
    for name in job.get("stand_ins", ()):
        getattr(stand_ins, name)()
    if passes := job.get("unpatched"):
        from fusion_passes.vllm import VllmPass

        inductor = {"post_grad_custom_post_pass": VllmPass(passes)}
        options["compilation_config"]["inductor_compile_config"] = inductor
    if adapter := job.get("lora"):
        from vllm.lora.request import LoRARequest

        extra["lora_request"] = LoRARequest("adapter", 1, adapter)
    llm = LLM(**options)
    if folder := job.get("reload"):
        if options.get("enable_sleep_mode"):
            llm.sleep(level=2)  # The weights' memory is given up.
            llm.wake_up()
        llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    vocabulary = options.get("max_logprobs", 0)  # If given, every token's value is recorded.
    greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False, "logprobs": vocabulary}
    if job.get("tokens_only"):
        greedy["logprobs"] = None
    lengths = job["new_tokens"]
    lengths = lengths if isinstance(lengths, list) else [lengths] * len(job["prompts"])
    sampling = [SamplingParams(max_tokens=length, **greedy) for length in lengths]
    prompts = [{"prompt_token_ids": prompt} for prompt in job["prompts"]]
    results, outputs = [], llm.generate(prompts, sampling, use_tqdm=False, **extra)
    for output in outputs:
        tokens, steps = list(output.outputs[0].token_ids), output.outputs[0].logprobs
        logprobs = [
            step[token].logprob
            for chosen, step in zip(tokens, steps or (), strict=steps is not None)
            for token in range(vocabulary) or [chosen]
        ]
        results.append({"tokens": tokens, "logprobs": logprobs})
    loaded = [
        name for name in sys.modules if name.startswith(("fusion_kernels", "fusion_patterns"))
    ]
    counters = {
        metric.name.removeprefix("vllm:spec_decode_"): getattr(metric, "value", None)
        for metric in (llm.get_metrics() if "speculative_config" in options else ())
    }
    counters["cached_tokens"] = sum(output.num_cached_tokens or 0 for output in outputs)
    outcome = {"results": results, "loaded": loaded, "counters": counters}
    path.with_suffix(".out").write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
