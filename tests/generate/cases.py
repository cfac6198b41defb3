"""Models and prompts for the decode loop, and comparisons with transformers' loop."""

import copy

import torch
import transformers
from transformers.generation import BaseStreamer

import fusion_passes
from tests.families import VOCABULARY, tiny_model
from tests.harness import DEVICE

CACHE = "past_key_values" if transformers.__version__ < "5.20" else "cache"
_LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_ssm": 128, "mamba_d_state": 8}
KINDS = {
    "full": ("qwen3", {"head_dim": 16}),
    "sliding": ("mistral", {"sliding_window": 6}),
    "mixed windows": (
        "gemma3_text",
        {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "hybrid": (
        "qwen3_5_text",
        {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4}
        | _LINEAR,
    ),
    "both in a layer": ("falcon_h1", {"mamba_chunk_size": 8, **_MAMBA}),
    "recurrent": ("mamba", {"state_size": 8}),
    "latent": ("deepseek_v3", {}),
    "experts": ("qwen3_moe", {}),
}


def model_of(kind="full", **changes):
    family, settings = KINDS[kind]
    return tiny_model(family, dtype=torch.float32, **settings | changes)


def vision_model():
    """A model with three rows of positions, and a prompt with an image in each of two rows."""
    text = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "head_dim": 16}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 10, "mrope_section": [4, 2, 2]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"patch_size": 2, "out_hidden_size": 64, "deepstack_visual_indexes": [0]}
    config = transformers.AutoConfig.for_model(
        "qwen3_vl", text_config=text | {"initializer_range": 0.12}, vision_config=vision,
        image_token_id=95,
    )  # fmt: skip
    model = transformers.AutoModelForImageTextToText.from_config(config).to(DEVICE).eval()
    inputs = prompts(12)
    inputs["input_ids"][:, 4:10] = 95
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == 95).long()
    inputs["image_grid_thw"] = torch.tensor([[1, 4, 6], [1, 2, 12]], device=DEVICE)
    return model, inputs | {"pixel_values": torch.randn(48, 24, device=DEVICE)}


def prompts(length=7, batch=2):
    """The first of several rows is padded on the left."""
    ids = torch.randint(1, VOCABULARY - 1, (batch, length), device=DEVICE)
    ids[: batch > 1, :3] = 0
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def accelerated(model, passes=()):
    return fusion_passes.accelerate(copy.deepcopy(model), passes, force=True)


def count_graphs(model):
    """Makes the backend run Dynamo's graphs as they are. Returns the list that they go into."""
    graphs = []

    def keep(module, inputs, patches):
        graphs.append(module)
        return module.forward

    model.generate.loop._backend.compile = keep
    return graphs


def reasons(model):
    skipped = fusion_passes.report_of(model).skipped
    return [skip.reason for skip in skipped if skip.pass_name == "generate"]


def assert_same_tokens(model, fast, inputs, **options):
    options = {"max_new_tokens": 20} | options
    expected = model.generate(**inputs, **options)
    assert fast.generate(**inputs, **options).tolist() == expected.tolist()
    assert not reasons(fast)
    assert fusion_passes.report_of(fast).counts["generate"]
    return expected


def early_ends(model, inputs, steps=(3, 9)):
    """End tokens with which each row stops by its entry of `steps`."""
    new = model.generate(**inputs, max_new_tokens=max(steps) + 1)[:, -max(steps) - 1 :]
    return [int(row[step]) for row, step in zip(new, steps, strict=False)]


def assert_same_cache(ours, theirs):
    assert type(ours) is type(theirs)
    for one, other in zip(ours.layers, theirs.layers, strict=True):
        assert type(one) is type(other)
        assert vars(one).keys() == vars(other).keys()
        for name, expected in vars(other).items():
            if name == "cumulative_length" and hasattr(other, "cumulative_length_int"):
                continue  # It stops somewhere once the window is full, and is not read again.
            found = vars(one)[name]
            if isinstance(expected, torch.Tensor | dict):
                torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
            else:
                assert found == expected, name


class Streamer(BaseStreamer):
    def __init__(self, on_token=lambda count: None):
        self.received, self.on_token = [], on_token

    def put(self, value):
        self.received.append((value.tolist(), value.dtype, value.device))
        self.on_token(len(self.received) - 1)

    def end(self):
        self.received.append("end")
