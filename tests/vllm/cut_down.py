"""`python -m tests.vllm.cut_down FOLDER`: real weights in 57 MB, for a machine with no network.

They are SmolLM2's first 8 layers, with the vocabulary cut to the words of one text.
"""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fusion_passes.demo import MODEL

VARIABLE, TEXT = "FUSION_TEST_CUT_DOWN", "text.json"
"""The variable that names such a folder to the tests, and its file with the text's tokens."""


def save(folder):
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, num_hidden_layers=8)
    text = " ".join(topics["objects"].split())
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[0, :400]
    words, places = ids.unique(return_inverse=True)
    embedding = model.model.embed_tokens.weight
    embedding.data = embedding.data[words]
    model.config.update({"vocab_size": len(words), "pad_token_id": 0})
    model.save_pretrained(folder)
    Path(folder, TEXT).write_text(json.dumps(places.tolist()))


if __name__ == "__main__":
    save(sys.argv[1])
