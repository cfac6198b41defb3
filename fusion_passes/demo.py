"""`python -m fusion_passes.demo`: generate text with `accelerate`, and print the report."""

import argparse
import sys

import torch

import fusion_passes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m fusion_passes.demo", description=__doc__)
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--tokens", type=int, default=32, help="the most tokens to generate")
    options = parser.parse_args(arguments)
    if options.tokens < 2:
        parser.error("--tokens must be at least 2: the first token is not compiled")
    try:
        from transformers import AutoModelForCausalLM, AutoTokenizer
    except ImportError:
        sys.exit('The demo needs transformers: pip install ".[transformers]"')

    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {options.model}: {str(error).splitlines()[0]}")
    if not on_gpu:
        print("No GPU: every rewrite is forced, and the fused ops run as their PyTorch references.")
    print("Compiling; the first run takes a minute or two.", flush=True)

    fusion_passes.accelerate(model, force=not on_gpu)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": options.prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(options.prompt, return_tensors="pt")
    ids = model.generate(**inputs.to(device), max_new_tokens=options.tokens, do_sample=False)
    text = tokenizer.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    print(f"\n{fusion_passes.report_of(model)}\n\n{text}")


if __name__ == "__main__":
    main()
