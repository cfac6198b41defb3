from functools import partial

import pytest

from fusion_passes.generate import cache, decoder, program, stock
from fusion_passes.generate.step import step


@pytest.fixture
def few_slots(monkeypatch):
    """The buffers grow at 16, 32 and 64 entries."""
    monkeypatch.setattr(cache, "_FEWEST_SLOTS", 16)
    monkeypatch.setattr(decoder, "_HEADROOM", 2)


@pytest.fixture
def untraced(monkeypatch, few_slots):
    """The whole loop, with the step run as it is written. Tracing it takes seconds."""

    def bind(self, model, state, on_traced=None):
        self._replay = partial(step, model, state, self._form)

    monkeypatch.setattr(program.Program, "bind", bind)
    monkeypatch.setattr(stock.torch, "compile", lambda function, **options: function)
