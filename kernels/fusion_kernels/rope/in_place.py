"""`fusion.rope_in_place`: RoPE for a host that expects q and k to change where they lie."""

from dataclasses import dataclass

from torch import Tensor

from fusion_kernels.rope.qk_norm_rope import QKNormRope
from fusion_kernels.runtime.launch import Plan
from fusion_kernels.runtime.op import Empty, Op, register


@register
@dataclass
class RopeInPlace(Op):
    """`table` has a row for each position: the cosine of each rotated pair, then the sines."""

    schema = (
        "rope_in_place(Tensor(a!) q, Tensor(b!) k, Tensor table, Tensor positions, "
        "bool interleaved=False) -> ()"
    )

    q: Tensor
    k: Tensor
    table: Tensor
    positions: Tensor
    interleaved: bool

    def _rotation(self, cos: Tensor, sin: Tensor) -> QKNormRope:
        options = {"rotary_dim": self.table.shape[-1], "interleaved": self.interleaved}
        return QKNormRope.bind(self.q, self.k, cos, sin, self.positions, **options)

    def check(self) -> None:
        self._rotation(*self.table.tensor_split(2, -1)).check()

    def outputs(self, empty: Empty) -> None:
        return None

    def reference(self) -> None:
        q, k = self._rotation(*self.table.tensor_split(2, -1)).reference()
        self.q.copy_(q)
        self.k.copy_(k)

    def launch(self, plan: Plan) -> None:
        pairs = self.table.shape[-1] // 2
        cos, sin = (plan.view(self.table, self.table.narrow(-1, i, pairs)) for i in (0, pairs))
        self._rotation(cos, sin).launch_into(plan, None, self.q, self.k)
