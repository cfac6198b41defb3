"""A real `vllm serve` on loopback, and clients that stream from it."""

import asyncio
import contextlib
import json
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import aiohttp

_HOST = "127.0.0.1"
_START_SECONDS = 900


@contextlib.contextmanager
def serving(options: dict[str, Any], environment: Mapping[str, str], log: Path) -> Iterator[str]:
    """Run a server with the `options` of `vllm.LLM`, and give the address of its completions."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    flags = {**options, "host": _HOST, "port": port}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", flags.pop("model")]
    command += [_flag(name.replace("_", "-"), given) for name, given in flags.items()]
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=environment, stdout=file, stderr=file) as server,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while "Application startup complete" not in log.read_text():
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"the server did not start:\n{log.read_text()[-8000:]}")
                time.sleep(1)
            yield f"http://{_HOST}:{port}/v1/completions"
        finally:
            server.terminate()


def _flag(name: str, given: Any) -> str:
    if isinstance(given, bool):
        return f"--{name}" if given else f"--no-{name}"
    return f"--{name}={json.dumps(given) if isinstance(given, dict) else given}"


@dataclass
class Reply:
    tokens: list[int] = field(default_factory=list)
    arrivals: list[float] = field(default_factory=list)
    """When each message with tokens came. With speculation, one may hold several."""

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]


def complete(address: str, prompts: list[list[int]], tokens: int, clients: int) -> list[Reply]:
    """Exactly `tokens` greedy tokens for each prompt, with `clients` requests open at a time."""

    async def request(session: aiohttp.ClientSession, prompt: list[int]) -> Reply:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "return_token_ids": True}
        reply = Reply()
        async with session.post(address, json=body, raise_for_status=True) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    message = json.loads(line.removeprefix(b"data: "))
                    if "error" in message:
                        raise RuntimeError(f"the server failed: {message['error']}")
                    if new := message["choices"][0]["token_ids"]:
                        reply.tokens += new
                        reply.arrivals.append(time.perf_counter())
        if len(reply.tokens) != tokens:
            raise RuntimeError(f"a reply has {len(reply.tokens)} tokens, not {tokens}")
        return reply

    async def request_all() -> list[Reply]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=clients)) as session:
            return await asyncio.gather(*(request(session, prompt) for prompt in prompts))

    return asyncio.run(request_all())
