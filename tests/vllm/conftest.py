import importlib.util
import os

import pytest
import torch

from tools import cpu_host

collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["test_*.py"]


@pytest.fixture(scope="session")
def host_environment(tmp_path_factory, pytestconfig):
    """The variables under which vLLM runs here, on loopback and with or without a GPU."""
    environment = {
        **os.environ,
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "FUSION_PASSES_FORCE": "1",
        "VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache")),
    }
    environment.pop(
        "PYTHONDONTWRITEBYTECODE", None
    )  # It doubles the time that vLLM takes to start.
    # Otherwise each compiled model has a cache of its own.
    environment.setdefault("TRITON_CACHE_DIR", os.path.expanduser("~/.triton/cache"))
    paths = [str(pytestconfig.rootpath), *filter(None, [os.environ.get("PYTHONPATH")])]
    if not torch.cuda.is_available():
        environment |= cpu_host.variables(tmp_path_factory.mktemp("driver"))
        paths.append(str(cpu_host.PLATFORM))
    return {**environment, "PYTHONPATH": os.pathsep.join(paths)}


@pytest.fixture
def environment(host_environment):
    return dict(host_environment)
