"""A progress bar for the first compile. It obeys transformers' `disable_progress_bar()`."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from transformers.utils import logging

_STAGES = ("tracing the step", "compiling it", "checking it", "warming it up", "ready")
_FORMAT = "fusion-passes: {desc} |{bar:8}| {elapsed}"


@contextlib.contextmanager
def compile_progress() -> Iterator[Callable[[str], None]]:
    """Gives a function that takes the name of the stage that begins."""
    ended = threading.Event()
    with logging.tqdm(total=len(_STAGES) - 1, desc=_STAGES[0], bar_format=_FORMAT) as bar:

        def begin(stage: str) -> None:
            bar.n = _STAGES.index(stage)
            bar.set_description_str(stage)

        def keep_time() -> None:
            while not ended.wait(1):
                bar.refresh()

        clock = threading.Thread(target=keep_time, daemon=True)
        clock.start()
        try:
            yield begin
            begin("ready")
        finally:
            ended.set()
            clock.join()
