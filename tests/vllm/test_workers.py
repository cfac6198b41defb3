from types import SimpleNamespace as Space

import pytest

from fusion_passes.vllm import releases
from fusion_passes.vllm.releases import v0_26
from fusion_passes.vllm.takeovers.takeover import Installation, Place, Stage, Takeover, replace


class Layer:
    def __init__(self, width):
        self.width = width

    def forward(self):
        return "theirs"


class Narrow(Takeover):
    def serves(self, layer):
        return isinstance(layer, Layer)

    def unsupported(self, place):
        return "too wide" if place.layer.width > 8 else None

    def unprofitable(self, place):
        return "slower" if place.layer.width > 4 else None

    def install(self, place):
        return replace(place.layer, "forward", lambda: "ours")


def installed(layers, force=False, stage=Stage.READY):
    config = Space(compilation_config=Space(static_forward_context=dict(enumerate(layers))))
    installation = Installation("narrow", [Narrow()])
    installation.advance(stage, Place(None, force, config))
    return installation


@pytest.mark.parametrize("force", [False, True])
def test_a_takeover_goes_in_where_it_can_and_says_why_not(force):
    layers = [Layer(width) for width in (4, 8, 16, None)]
    assert not installed(layers, force, Stage.LOADED).report.counts
    installation = installed([*layers, "of another kind"], force)
    assert [layer.forward() == "ours" for layer in layers] == [True, force, False, False]
    assert installation.report.counts == {"narrow": 1 + force}
    *reasons, fault = (skip.reason for skip in installation.report.skipped)
    assert reasons == ["slower", "too wide"][force:]
    assert fault.startswith("looking at vLLM's code raised TypeError")
    installation.undo()
    assert not any("forward" in vars(layer) for layer in layers)


def test_an_undo_leaves_what_was_set_after_it():
    installation = installed([layer := Layer(4)])
    layer.forward = lambda: "later"
    installation.undo()
    assert layer.forward() == "later"


@pytest.mark.parametrize("version", ["0.26.1", "0.35.0", "0.27.0rc1", "of unknown version"])
def test_a_repair_applies_to_its_release_only(version, monkeypatch):
    monkeypatch.setattr(releases, "installed", lambda: version)
    context = Space(prefill_tokens_with_context=3)
    releases.repair.__wrapped__("latent_metadata")(Space(prefill=Space(chunked_context=context)))
    assert (context.prefill_tokens_with_context is None) == (version == "0.26.1")


@pytest.mark.parametrize(
    ("requests", "longest", "expected"), [(4, 145, 580), (100, 128, 8100), (256, 32, 8192)]
)
def test_the_warm_up_gives_no_request_too_many_tokens(requests, longest, expected):
    ranges = [Space(end=64), Space(end=8192)]
    config = Space(
        compilation_config=Space(cudagraph_capture_sizes=[1], get_compile_ranges=lambda: ranges),
        scheduler_config=Space(max_num_seqs=requests),
        model_config=Space(max_model_len=longest),
    )
    runner = Space(_dummy_run=lambda num_tokens, **options: num_tokens)
    v0_26.warm_up(runner, config)
    assert runner._dummy_run(8192, skip_eplb=True) == expected
    assert runner._dummy_run(num_tokens=8192, is_profile=True) == 8192
