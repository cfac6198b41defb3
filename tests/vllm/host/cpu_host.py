"""With this folder on `PYTHONPATH`, vLLM's CUDA wheel takes its GPU code paths on the CPU."""


def platform():
    return "cpu_host_platform.Platform"
