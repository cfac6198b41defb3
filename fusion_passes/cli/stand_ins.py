"""Ops that stand in a traced graph for work that no pass can look into."""

import torch
from torch import Tensor


@torch.library.custom_op("fusion_explain::quantised_layer", mutates_args=())
def quantised_layer(x: Tensor, others: list[Tensor], outputs: int) -> Tensor:
    return x.new_zeros((*x.shape[:-1], outputs))


@torch.library.custom_op("fusion_explain::all_reduce", mutates_args=())
def all_reduce(x: Tensor) -> Tensor:
    return x.new_zeros(x.shape)


quantised_layer.register_fake(lambda x, others, outputs: x.new_empty((*x.shape[:-1], outputs)))
all_reduce.register_fake(lambda x: x.new_empty(x.shape))
