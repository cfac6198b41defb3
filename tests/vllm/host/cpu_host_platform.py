import ctypes
import os

from vllm.platforms import interface
from vllm.v1.attention.backends.registry import AttentionBackendEnum


def _answer(value):
    return classmethod(lambda cls, *args, **kwargs: value)


class Platform(interface.Platform):
    _enum = interface.PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key, dist_backend = "CPU", "gloo"
    device_control_env_var = "FUSION_TEST_DEVICES"

    get_device_name = _answer("cpu")
    get_device_total_memory = _answer(2**32)
    get_current_memory_usage = _answer(0)
    num_compute_units = _answer(1)
    set_device = manual_seed_all = _answer(None)
    is_pin_memory_available = _answer(False)
    # Attention and collectives stay opaque ops, as on CUDA. Triton's interpreter runs attention.
    opaque_attention_op = use_custom_op_collectives = _answer(True)
    support_hybrid_kv_cache = _answer(True)
    get_device_communicator_cls = _answer("cpu_host_worker.Communicator")

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, *args, **kwargs):
        return (selected_backend or AttentionBackendEnum.TRITON_ATTN).get_path()

    @classmethod
    def import_kernels(cls):
        """For the schemas of `_C`. The library loads once something stands in for the driver."""
        ctypes.CDLL(os.environ["FUSION_TEST_DRIVER"])
        import vllm._C_stable_libtorch
        import vllm._moe_C_stable_libtorch  # noqa: F401

    @classmethod
    def check_and_update_config(cls, config):
        compilation, parallel = config.compilation_config, config.parallel_config
        parallel.worker_cls = "cpu_host_worker.Worker"
        parallel.disable_custom_all_reduce = True
        config.scheduler_config.async_scheduling = False
        if config.model_config:
            config.model_config.disable_cascade_attn = True
        compilation.compile_sizes = compilation.compile_sizes or []
        compilation.pass_config.fuse_rope_kvcache_cat_mla = False  # Defined on GPUs only.
        for option in ("combo_kernels", "benchmark_combo_kernel"):
            compilation.inductor_compile_config[option] = False
