"""The process that `process.py` starts. It reads a job, and leaves an answer or a failure."""

import gc
import logging
import os
import pickle
import sys
import traceback
import warnings
from pathlib import Path

from fusion_passes.cli.outcome import Answer, Failure, as_failure


def main() -> None:
    job, result = map(Path, sys.argv[1:])
    options, card = pickle.loads(job.read_bytes())
    gc.set_threshold(1_000_000)
    warnings.simplefilter("ignore")
    for name in ("torch.utils._pytree", "torch.utils.cpp_extension"):  # They warn on import.
        logging.getLogger(name).setLevel(logging.ERROR)
    outcome: Answer | Failure
    try:
        from fusion_passes.cli.in_vllm import absent_gpu

        absent_gpu.pretend(card, job.parent)  # Before anything imports vLLM.
        from fusion_passes.cli.in_vllm.account import explain

        outcome = explain(options, card)
    except KeyboardInterrupt:
        return
    except Exception as error:
        if options.traceback:
            traceback.print_exc()
        outcome = as_failure(error)
    result.write_bytes(pickle.dumps(outcome))
    sys.stdout.flush()
    os._exit(0)  # The libraries would look for the GPU as they shut down.
