"""`fusion.mla_rope`, `mla_rope_cache` and `mla_write_cache`: from the projections to the cache."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusion_kernels.mla.rope_kernel import mla_rope_kernel
from fusion_kernels.norm.norm import Norm
from fusion_kernels.rope.qk_norm_rope import LAST_OPTIONS_SCHEMA, MAX_HEAD_DIM, QKNormRope
from fusion_kernels.runtime.device_functions import ASSERTING
from fusion_kernels.runtime.kv_cache import check_cache, check_slots, paged_places, places_of, write
from fusion_kernels.runtime.launch import Plan, cdiv, next_power_of_2
from fusion_kernels.runtime.op import Empty, Op, register, require, require_float, require_vector
from fusion_kernels.runtime.rows import strides_of

OPTIONS_SCHEMA = (
    "Tensor? positions=None, Tensor? weight=None, float eps=1e-06, float weight_offset=0.0, "
    "bool interleaved=False, bool to_halves=False"
)
_ABSENT: dict[str, Any] = {
    **dict.fromkeys(("q", "q_out", "latent_out", "k_out", "weight", "cos", "sin", "positions")),
    **dict.fromkeys(("q_strides", "cos_strides", "sin_strides", "position_strides")),
    **dict.fromkeys(("latent_cache", "rope_cache", "slots", "scale", "PAGE", "NORM")),
    **dict.fromkeys(("latent_cache_strides", "rope_cache_strides", "slot_strides")),
    **dict.fromkeys(("weight_stride", "table_rows", "slot_count", "cache_blocks", "cache_size"), 0),
    **dict.fromkeys(("HEADS", "KEPT", "ROPE_START", "eps"), 0),
    **dict.fromkeys(("INTERLEAVED", "STAYS_INTERLEAVED", "PER_CHANNEL", "CONSECUTIVE"), False),
    **dict.fromkeys(("INVERSE", "CHECK_INDICES"), False),
}


@dataclass
class _LatentRows(Op):
    latent: Tensor
    k_rope: Tensor

    def check_rows(self, *ranks: int) -> None:
        latent, k_rope = self.latent, self.k_rope
        require_float(latent=latent, k_rope=k_rope)
        message = "latent must be [{}tokens, width], not {}"
        require(latent.dim() in ranks, message, "(batch,) " * (3 in ranks), latent.shape)
        message = "latent {} and k_rope {} may differ only in their width"
        require(latent.shape[:-1] == k_rope.shape[:-1], message, latent.shape, k_rope.shape)
        for name, x in (("latent", latent), ("k_rope", k_rope)):
            message = "{}'s width {} is not in 1..{}"
            require(0 < x.shape[-1] <= MAX_HEAD_DIM, message, name, x.shape[-1], MAX_HEAD_DIM)
        require(k_rope.shape[-1] % 2 == 0, "k_rope's width must be even: {}", k_rope.shape)

    def launch_rows(self, plan: Plan, **arguments: Any) -> None:
        arguments = _ABSENT | arguments
        block_kept, rope = next_power_of_2(arguments["KEPT"]), self.k_rope.shape[-1]
        block_heads = min(
            next_power_of_2(arguments["HEADS"]), max(1024 // max(block_kept, rope), 1)
        )
        block_heads = next_power_of_2(block_heads)
        plan.kernel(
            mla_rope_kernel,
            self.latent.shape[:-1].numel() * (cdiv(arguments["HEADS"], block_heads) + 1),
            latent=self.latent,
            k_rope=self.k_rope,
            latent_strides=strides_of(self.latent, 3),
            k_strides=strides_of(self.k_rope, 3),
            length=self.latent.shape[-2],
            LATENT=self.latent.shape[-1],
            ROPE=rope,
            BLOCK_HEADS=block_heads,
            BLOCK_KEPT=block_kept,
            BLOCK_LATENT=next_power_of_2(self.latent.shape[-1]),
            BLOCK_PAIRS=next_power_of_2(rope // 2),
            num_warps=2,
            **arguments,
        )


@register
@dataclass
class MlaRope(_LatentRows):
    """Returns q, the latent and k_rope. `docs/ops.md` describes the arguments."""

    schema = (
        "mla_rope(Tensor q, Tensor latent, Tensor k_rope, Tensor cos, Tensor sin, "
        f"{OPTIONS_SCHEMA}, {LAST_OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor)"
    )

    q: Tensor
    cos: Tensor
    sin: Tensor
    positions: Tensor | None
    weight: Tensor | None
    eps: float
    weight_offset: float
    interleaved: bool
    to_halves: bool
    inverse: bool
    check_indices: bool

    @property
    def kept(self) -> int:
        """The channels at the start of each head of q that are not rotated."""
        return self.q.shape[-1] - self.k_rope.shape[-1]

    @property
    def rotation(self) -> QKNormRope:
        turned = self.q[..., self.kept :], self.k_rope.unsqueeze(-2)
        return QKNormRope.bind(
            *turned, self.cos, self.sin, self.positions, interleaved=self.interleaved,
            inverse=self.inverse, check_indices=self.check_indices,
        )  # fmt: skip

    @property
    def normaliser(self) -> Norm:
        return Norm(self.weight, self.eps, self.weight_offset)

    def check(self) -> None:
        q, latent = self.q, self.latent
        self.check_rows(2, 3)
        fits = q.shape[:-2] == latent.shape[:-1] and 0 <= self.kept <= MAX_HEAD_DIM
        require(fits, "q {} is not the heads that go with k_rope {}", q.shape, self.k_rope.shape)
        require(q.dtype == latent.dtype, "q is {} but latent is {}", q.dtype, latent.dtype)
        require(self.interleaved or not self.to_halves, "to_halves needs interleaved")
        require_vector(latent.shape[-1], weight=self.weight)
        self.rotation.check()

    def outputs(self, empty: Empty) -> tuple[Tensor, ...]:
        return tuple(empty(x.shape, self.q.dtype) for x in (self.q, self.latent, self.k_rope))

    def reference(self) -> tuple[Tensor, ...]:
        q, k = self.rotation.reference()
        if self.to_halves:
            q, k = (torch.cat((x[..., 0::2], x[..., 1::2]), -1) for x in (q, k))
        latent = self.normaliser.reference(self.latent)
        return torch.cat((self.q[..., : self.kept], q), -1), latent.to(q.dtype), k.squeeze(-2)

    def launch(self, plan: Plan, **cache: Any) -> tuple[Tensor, ...]:
        q_out, latent_out, k_out = self.outputs(plan.empty)
        self.launch_rows(
            plan,
            q=self.q,
            q_out=q_out,
            latent_out=latent_out,
            k_out=k_out,
            weight=self.weight,
            cos=self.cos,
            sin=self.sin,
            positions=self.positions,
            q_strides=strides_of(self.q, 4),
            cos_strides=strides_of(self.cos, 3),
            sin_strides=strides_of(self.sin, 3),
            position_strides=(0, *strides_of(self.positions, 2)),
            weight_stride=strides_of(self.weight, 1)[0],
            table_rows=0 if self.positions is None else self.cos.shape[0],
            HEADS=self.q.shape[-2],
            KEPT=self.kept,
            **self.normaliser.arguments(),
            INTERLEAVED=self.interleaved,
            STAYS_INTERLEAVED=self.interleaved and not self.to_halves,
            PER_CHANNEL=self.cos.shape[-1] == self.k_rope.shape[-1],
            INVERSE=self.inverse,
            CHECK_INDICES=self.check_indices,
            **cache,
            **(ASSERTING if self.check_indices else {}),
        )
        return q_out, latent_out, k_out


def _destination(latent_cache: Tensor, slots: Tensor, paged: bool) -> dict[str, Any]:
    return {
        "slots": slots if latent_cache.shape[2] else None,
        "slot_strides": strides_of(slots, 2),
        "slot_count": slots.shape[-1] if slots.dim() else 0,
        "cache_blocks": latent_cache.shape[0],
        "cache_size": latent_cache.shape[2],
        "latent_cache_strides": strides_of(latent_cache, 4),
        "PAGE": latent_cache.shape[2] if paged else None,
        "CONSECUTIVE": slots.dim() == 0,
    }


@register
@dataclass
class MlaRopeCache(MlaRope):
    """`mla_rope` that also stores the latent and k_rope, in place."""

    schema = (
        "mla_rope_cache(Tensor q, Tensor latent, Tensor k_rope, Tensor cos, Tensor sin, "
        f"Tensor(a!) latent_cache, Tensor(b!) rope_cache, Tensor slots, {OPTIONS_SCHEMA}, "
        f"bool paged=False, Tensor? scale=None, {LAST_OPTIONS_SCHEMA}) -> (Tensor, Tensor, Tensor)"
    )

    latent_cache: Tensor
    rope_cache: Tensor
    slots: Tensor
    paged: bool
    scale: Tensor | None

    def check(self) -> None:
        super().check()
        check_cache("latent", self.latent.unsqueeze(-2), self.latent_cache, self.scale)
        check_cache("rope", self.k_rope.unsqueeze(-2), self.rope_cache, None)
        shapes = self.latent_cache.shape, self.rope_cache.shape
        require(shapes[0][:3] == shapes[1][:3], "latent_cache is {} but rope_cache is {}", *shapes)
        check_slots("latent", self.latent.unsqueeze(-2), self.latent_cache, self.slots, self.paged)

    def reference(self) -> tuple[Tensor, ...]:
        q, latent, k_rope = super().reference()
        if self.latent_cache.shape[2]:
            where = self.latent_cache, self.slots, self.paged, self.check_indices
            places = places_of(latent.unsqueeze(-2), *where)
            write(latent.unsqueeze(-2), self.latent_cache, self.scale, places)
            write(k_rope.unsqueeze(-2), self.rope_cache, self.scale, places)
        return q, latent, k_rope

    def launch(self, plan: Plan, **cache: Any) -> tuple[Tensor, ...]:
        return super().launch(
            plan,
            latent_cache=self.latent_cache,
            rope_cache=self.rope_cache,
            rope_cache_strides=strides_of(self.rope_cache, 4),
            scale=self.scale,
            **_destination(self.latent_cache, self.slots, self.paged),
        )


@register
@dataclass
class MlaWriteCache(_LatentRows):
    """Stores each token's latent, then its k_rope, in one row of a paged cache."""

    schema = (
        "mla_write_cache(Tensor latent, Tensor k_rope, Tensor(a!) cache, Tensor slots, "
        "Tensor? scale=None) -> ()"
    )

    cache: Tensor
    slots: Tensor
    scale: Tensor | None

    def check(self) -> None:
        self.check_rows(2)
        cache, width = self.cache, self.latent.shape[1] + self.k_rope.shape[1]
        fits = cache.dim() == 3 and cache.shape[2] == width
        require(fits, "the cache must be [blocks, slots, {}], not {}", width, cache.shape)
        check_cache("latent", cache[:, :1], cache[:, None], self.scale)
        require(self.slots.dim() == 1, "slots must have one dimension: {}", self.slots.shape)
        check_slots("latent", self.latent[:, None], cache[:, None], self.slots, paged=True)

    def outputs(self, empty: Empty) -> None:
        return None

    def reference(self) -> None:
        rows, cache = torch.cat((self.latent, self.k_rope), 1)[:, None], self.cache[:, None]
        write(rows, cache, self.scale, paged_places(self.slots[: len(rows)].long(), cache))

    def launch(self, plan: Plan) -> None:
        destination = _destination(self.cache[:, None], self.slots, paged=True)
        self.launch_rows(
            plan,
            latent_cache=self.cache,
            rope_cache=self.cache,
            rope_cache_strides=destination["latent_cache_strides"],
            scale=self.scale,
            ROPE_START=self.latent.shape[1],
            **destination,
        )
