"""`fusion.qk_norm_rope`: RMSNorm on q and k, then rotary position embedding."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusion_kernels.norm.norm import Norm
from fusion_kernels.rope.kernel import NO_CACHE, RopeConfig, rope_config, rope_kernel
from fusion_kernels.runtime.device_functions import ASSERTING
from fusion_kernels.runtime.kv_cache import INDEX_DTYPES, check_range
from fusion_kernels.runtime.launch import Plan, cdiv, next_power_of_2
from fusion_kernels.runtime.op import Empty, Op, register, require, require_float, widen
from fusion_kernels.runtime.rows import strides_of

NORMS = ("none", "head", "all_heads")
MAX_NORM_WIDTH = 32768
MAX_HEAD_DIM = 4096

OPTIONS_SCHEMA = (
    "Tensor? positions=None, Tensor? q_weight=None, Tensor? k_weight=None, Tensor? q_bias=None, "
    'Tensor? k_bias=None, str norm="none", float eps=1e-06, float weight_offset=0.0, '
    "int? rotary_dim=None, bool interleaved=False, int[]? mrope_section=None, "
    "bool mrope_interleaved=False, ScalarType? out_dtype=None"
)
LAST_OPTIONS_SCHEMA = "bool inverse=False, bool check_indices=False"
"""These follow any options that an op adds to `OPTIONS_SCHEMA`."""
LAST_QK_OPTIONS_SCHEMA = f"{LAST_OPTIONS_SCHEMA}, ScalarType? k_dtype=None"


def mrope_rows(section: list[int], interleaved: bool) -> list[int]:
    """Which of the three rows of positions turns each pair of channels."""
    if not interleaved:
        return [row for row, size in enumerate(section) for _ in range(size)]
    return [pair % 3 if pair < 3 * section[pair % 3] else 0 for pair in range(sum(section))]


def per_channel(per_pair: Tensor, interleaved: bool) -> Tensor:
    return per_pair.repeat_interleave(2, -1) if interleaved else torch.cat((per_pair, per_pair), -1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate as many of x's channels as cos and sin have."""
    turned, tail = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    if interleaved:
        partner = torch.stack((-turned[..., 1::2], turned[..., 0::2]), -1).flatten(-2)
    else:
        first, second = turned.chunk(2, -1)
        partner = torch.cat((-second, first), -1)
    return torch.cat((turned * cos + partner * sin, tail), -1)


@register
@dataclass
class QKNormRope(Op):
    """Returns q and k, normalised and rotated. `docs/ops.md` describes the arguments."""

    schema = (
        f"qk_norm_rope(Tensor q, Tensor k, Tensor cos, Tensor sin, {OPTIONS_SCHEMA}, "
        f"{LAST_QK_OPTIONS_SCHEMA}) -> (Tensor, Tensor)"
    )

    q: Tensor
    k: Tensor
    cos: Tensor
    sin: Tensor
    positions: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    q_bias: Tensor | None
    k_bias: Tensor | None
    norm: str
    eps: float
    weight_offset: float
    rotary_dim: int | None
    interleaved: bool
    mrope_section: list[int] | None
    mrope_interleaved: bool
    out_dtype: torch.dtype | None
    inverse: bool
    check_indices: bool
    k_dtype: torch.dtype | None

    @property
    def rotary(self) -> int:
        return self.q.shape[-1] if self.rotary_dim is None else self.rotary_dim

    @property
    def dtype(self) -> torch.dtype:
        return self.out_dtype or self.q.dtype

    def check(self) -> None:
        q, k = self.q, self.k
        require_float(q=q, k=k, cos=self.cos, sin=self.sin, out_dtype=self.out_dtype)
        require_float(k_dtype=self.k_dtype)
        require(q.dim() in (3, 4), "q must be [(batch,) tokens, heads, head_dim], not {}", q.shape)
        alike = k.dim() == q.dim() and k.shape[:-2] == q.shape[:-2] and k.shape[-1] == q.shape[-1]
        require(alike, "q {} and k {} may differ only in their heads", q.shape, k.shape)
        require(q.dtype == k.dtype, "q is {} but k is {}", q.dtype, k.dtype)
        require(q.shape[-2] > 0 and k.shape[-2] > 0, "q and k need at least one head each")
        require(q.shape[-1] <= MAX_HEAD_DIM, "head_dim is above {}", MAX_HEAD_DIM)
        self._check_norm()
        self._check_angles()

    def _check_norm(self) -> None:
        require(self.norm in NORMS, "norm must be one of {}, not {!r}", NORMS, self.norm)
        for name in ("q_weight", "k_weight", "q_bias", "k_bias"):
            if (vector := getattr(self, name)) is not None:
                heads, head_dim = getattr(self, name[0]).shape[-2:]
                require(self.norm != "none", '{} is given but norm is "none"', name)
                require_float(**{name: vector})
                fits = vector.shape in ((head_dim,), (heads, head_dim))
                message = "{} must be [{}] or [{}, {}], not {}"
                require(fits, message, name, head_dim, heads, head_dim, vector.shape)
        if self.norm == "all_heads":
            width = max(self.q.shape[-2], self.k.shape[-2]) * self.q.shape[-1]
            require(width <= MAX_NORM_WIDTH, "a norm across heads is wider than {}", MAX_NORM_WIDTH)

    def _check_angles(self) -> None:
        cos, positions, rotary, tokens = self.cos, self.positions, self.rotary, self.q.shape[:-2]
        fits = rotary % 2 == 0 and 0 < rotary <= self.q.shape[-1]
        require(fits, "rotary_dim must be even and within {}, not {}", self.q.shape[-1], rotary)
        require(cos.shape == self.sin.shape, "cos is {} but sin is {}", cos.shape, self.sin.shape)
        fits = cos.dim() > 0 and cos.shape[-1] in (rotary, rotary // 2)
        require(fits, "cos must be {} or {} wide, not {}", rotary, rotary // 2, cos.shape)
        if positions is None:
            require(self.mrope_section is None, "mrope_section needs positions")
            require(_broadcasts(cos.shape[:-1], tokens), "cos {} is not for {}", cos.shape, tokens)
            return
        fits = cos.dim() == 2 and cos.shape[0] > 0
        require(fits, "with positions, cos must be a table with rows, not {}", cos.shape)
        message = "positions must be int32 or int64, not {}"
        require(positions.dtype in INDEX_DTYPES, message, positions.dtype)
        shape = positions.shape
        if (section := self.mrope_section) is not None:
            fits = len(section) == 3 and min(section) >= 0 and sum(section) == rotary // 2
            require(fits, "mrope_section must be 3 sizes adding to {}: {}", rotary // 2, section)
            require(shape[:1] == (3,), "mRoPE needs 3 rows of positions, not {}", shape)
            shape = shape[1:]
        require(_broadcasts(shape, tokens), "positions {} are not for {}", positions.shape, tokens)

    def outputs(self, empty: Empty) -> tuple[Tensor, Tensor]:
        return empty(self.q.shape, self.dtype), empty(self.k.shape, self.k_dtype or self.dtype)

    def reference(self) -> tuple[Tensor, Tensor]:
        cos, sin = self._angles(self.cos), self._angles(self.sin)
        sin = -sin if self.inverse else sin
        q = rotate(self._normalise(self.q, self.q_weight, self.q_bias), cos, sin, self.interleaved)
        k = rotate(self._normalise(self.k, self.k_weight, self.k_bias), cos, sin, self.interleaved)
        return q.to(self.dtype), k.to(self.k_dtype or self.dtype)

    def _angles(self, values: Tensor) -> Tensor:
        """cos or sin as [..., 1, rotary_dim]."""
        if self.positions is not None:
            size = values.shape[0]
            if self.check_indices:
                check_range("position", self.positions, size)
            values = values[(self.positions + size * (self.positions < 0)).clamp(0, size - 1)]
        if values.shape[-1] != self.rotary:
            values = per_channel(values, self.interleaved)
        if self.mrope_section is not None:
            rows = torch.tensor(mrope_rows(self.mrope_section, self.mrope_interleaved))
            row = per_channel(rows, self.interleaved).to(values.device)
            values = torch.where(row == 0, values[0], torch.where(row == 1, values[1], values[2]))
        return widen(values).unsqueeze(-2)

    def _normalise(self, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if self.norm == "none":
            return widen(x)
        x, norm = widen(x), Norm(weight, self.eps, self.weight_offset, bias)
        if self.norm == "head":
            return norm.reference(x)
        return norm.scaled(x, x.flatten(-2).square().mean(-1)[..., None, None])

    def launch(self, plan: Plan, config: RopeConfig | None = None) -> tuple[Tensor, Tensor]:
        return self.launch_into(plan, config, *self.outputs(plan.empty))

    def launch_into(
        self, plan: Plan, config: RopeConfig | None, q_out: Tensor, k_out: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The results go to contiguous tensors, or to q and k themselves."""
        tokens, head_dim = self.q.shape[:-2].numel(), self.q.shape[-1]
        q_heads, k_heads = self.q.shape[-2], self.k.shape[-2]
        config = config or rope_config(q_heads, k_heads, head_dim, self.norm)
        cache = self._cache_arguments()
        groups = cdiv(q_heads, config.block_heads)
        groups += cdiv(k_heads, config.block_heads) * (1 if cache["v"] is None else 2)
        vectors = (self.q_weight, self.k_weight, self.q_bias, self.k_bias)
        q_weight, k_weight, q_bias, k_bias = (strides_of(vector, 2) for vector in vectors)
        section, norm = self.mrope_section, Norm(None, self.eps, self.weight_offset).arguments()
        plan.kernel(
            rope_kernel,
            cdiv(tokens, config.block_tokens) * groups,
            q=self.q,
            k=self.k,
            q_out=q_out,
            k_out=k_out if k_out.numel() else None,
            cos=self.cos,
            sin=self.sin,
            positions=self.positions,
            q_weight=self.q_weight,
            k_weight=self.k_weight,
            q_bias=self.q_bias,
            k_bias=self.k_bias,
            tokens=tokens,
            length=self.q.shape[-3],
            table_rows=0 if self.positions is None else self.cos.shape[0],
            q_strides=strides_of(self.q, 4),
            k_strides=strides_of(self.k, 4),
            cos_strides=strides_of(self.cos, 3),
            sin_strides=strides_of(self.sin, 3),
            position_strides=self._position_strides(),
            q_vector_strides=(*q_weight, *q_bias),
            k_vector_strides=(*k_weight, *k_bias),
            IN_PLACE=q_out is self.q,
            BATCHED=self.q.dim() == 4 and self.q.shape[0] > 1,
            Q_HEADS=q_heads,
            K_HEADS=k_heads,
            HEAD_DIM=head_dim,
            ALL_HEADS=self.norm == "all_heads",
            **(norm | {"NORM": None} if self.norm == "none" else norm),
            PAIRS=self.rotary // 2,
            INTERLEAVED=self.interleaved,
            PER_CHANNEL=self.cos.shape[-1] == self.rotary,
            HEIGHT_PAIRS=None if section is None else section[1],
            WIDTH_PAIRS=None if section is None else section[2],
            MROPE_INTERLEAVED=self.mrope_interleaved,
            INVERSE=self.inverse,
            CHECK_INDICES=self.check_indices,
            BLOCK_TOKENS=config.block_tokens,
            BLOCK_HEADS=config.block_heads,
            BLOCK_PAIRS=next_power_of_2(self.rotary // 2),
            BLOCK_TAIL=next_power_of_2(head_dim - self.rotary),
            num_warps=config.num_warps,
            **cache,
            **(ASSERTING if self.check_indices else {}),
        )
        return q_out, k_out

    def _position_strides(self) -> tuple[int, ...]:
        if self.positions is None or self.mrope_section is None:
            return (0, *strides_of(self.positions, 2))
        return (self.positions.stride(0), *strides_of(self.positions[0], 2))

    def _cache_arguments(self) -> dict[str, Any]:
        return NO_CACHE


def _broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size == wanted or size == 1 for size, wanted in pairs)
