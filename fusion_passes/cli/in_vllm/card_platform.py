"""vLLM's platform for CUDA, with the answers of a card that is not there."""

from typing import Any

from vllm.platforms.cuda import NonNvmlCudaPlatform


class CardPlatform(NonNvmlCudaPlatform):
    """It asks PyTorch about the card, and `absent_gpu` has PyTorch answer."""

    device_type = "cpu"

    @classmethod
    def device_count(cls) -> int:
        return 2**16

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return 0
