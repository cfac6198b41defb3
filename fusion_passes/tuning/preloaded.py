"""What the processes of `tune` would each import or hash. They are forked from one that has."""

import torch._inductor.compile_fx  # noqa: F401
import transformers.modeling_utils  # noqa: F401
from torch._inductor.codecache import torch_key
from triton.runtime.cache import triton_key

import fusion_passes.compile.backend  # noqa: F401
from fusion_passes.cache_key import source_digest

torch_key(), triton_key(), source_digest()
