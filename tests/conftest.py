import os

import pytest
import torch

if not torch.cuda.is_available():
    # Triton reads this on import. With it, CPU tensors run the kernels, not the references.
    os.environ.setdefault("TRITON_INTERPRET", "1")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
os.environ["FUSION_PASSES_TUNING"] = os.devnull  # No folder, so none of the user's settings.
# Inductor's C++ for the CPU compiles much sooner without vector code and the probes for it.
os.environ.setdefault("ATEN_CPU_CAPABILITY", "default")
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")
torch.set_num_threads(1)


def _prepare_each_module_once():
    """The interpreter searches all of `triton.language` anew at each call of a device function."""
    from triton.runtime.interpreter import InterpretedFunction

    slowly, prepared = InterpretedFunction.__call__, set()

    def call(self, *args, **kwargs):
        if self.fn.__module__ in prepared:
            return self.rewrite()(*args, **kwargs)
        prepared.add(self.fn.__module__)
        return slowly(self, *args, **kwargs)

    InterpretedFunction.__call__ = call


_prepare_each_module_once()


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked long")


def pytest_collection_modifyitems(items):
    """vLLM's engines on a GPU take longest, so they start first."""
    items.sort(key=lambda item: not (item.path.parent.name == "vllm" and "gpu" in item.keywords))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    other = "newest" if torch.__version__ < "2.12" else "oldest"
    if item.get_closest_marker(other) and not torch.cuda.is_available():
        pytest.skip(f"left to the {other} version set")
    runs_long = item.config.getoption("long") or torch.cuda.is_available()
    if item.get_closest_marker("long") and not runs_long:
        pytest.skip("needs --long")


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
    torch.compiler.reset()
