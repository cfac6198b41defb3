"""Where in a model a node of its graph comes from."""

import re
from pathlib import PurePath

from torch.fx import Node


def source_frame(node: Node) -> tuple[str, int] | None:
    """The file and the line of the model's code."""
    frames = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
    # The innermost frame may be in a library's wrapper, such as torch.nn.Linear or a vLLM IR op.
    frames = [frame for frame in frames if not {"torch", "ir"} & set(PurePath(frame[0]).parts[-4:])]
    return (frames[-1][0], int(frames[-1][1])) if frames else None


def source_line(node: Node) -> str:
    frame = source_frame(node)
    return f"{PurePath(frame[0]).name}:{frame[1]}" if frame else ""


def module_path(node: Node) -> str:
    """The innermost module as `named_modules` spells it, such as `model.layers.3.mlp`."""
    paths = [entry[0] for entry in (node.meta.get("nn_module_stack") or {}).values()]
    return dotted(next((x for x in reversed(paths) if not x.startswith("G[")), ""))  # No global.


def dotted(path: str) -> str:
    """From Dynamo's spelling of the way to a module."""
    path = re.sub(r"\[slice\([^)]*\)\]|\._modules|^L\['\w+'\]", "", path)
    return ".".join(re.findall(r"\w+", path))
