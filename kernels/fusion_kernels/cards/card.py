"""What launch settings and cost decisions need to know about a device."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Card:
    """A GPU, as far as our decisions can tell two apart."""

    arch: str
    """`sm_90`, `gfx942`, or the device type of anything else, such as `cpu`."""

    @property
    def capability(self) -> int:
        """The compute capability of an NVIDIA card (90 for Hopper); 0 for anything else."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def has_pdl(self) -> bool:
        """Whether a kernel can start before its predecessor ends."""
        return self.capability >= 90

    @property
    def has_fp8(self) -> bool:
        """Whether our kernels can compute with `float8_e4m3fn` there."""
        return self.capability >= 89 or self.arch == "cpu"


HOPPER = Card("sm_90")


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(device.type)
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Card(properties.gcnArchName.split(":")[0])
    return Card(f"sm_{properties.major}{properties.minor}")
