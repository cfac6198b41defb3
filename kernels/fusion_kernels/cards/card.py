"""A card: its features, and whether an op pays on it."""

import functools
from dataclasses import dataclass

import torch

from fusion_kernels.cards import sm_90
from fusion_kernels.cards.problem import DECODE_TOKENS, UNCOUNTED, Baseline, Count, Problem, Untimed
from fusion_kernels.cards.tuning_file import Question, trials, uses_shipped, verdicts_in_force
from fusion_kernels.cards.verdicts import batch_of, case_of, judge

MEASURED = {"sm_90": sm_90.MEASURED}
_OLDEST = 80
"""No rewrite is known to pay below this capability, or on a card that is not NVIDIA's."""
_ONLY_ON_HOPPER = "only known to be faster on Hopper, not"
_ANY = Problem()
_IN_BOTH_HOSTS = Baseline.INDUCTOR, Baseline.CUBLAS, Baseline.SDPA, Baseline.TINYGEMM, Baseline.MSLK
_SHARED_KB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}
_SHARED_KB |= {"gfx942": 64}


@dataclass(frozen=True)
class Card:
    """A GPU, as far as our decisions can tell two apart."""

    arch: str
    """`sm_90`, `gfx942`, or the device type of anything else, such as `cpu`."""

    def loses(self, op: str, problem: Problem = _ANY, *, against: Baseline) -> str | None:
        """Why `op` does not pay for `problem` here, or `None` if it does.

        The user's verdicts decide, unless the op is known to lose even on Hopper.
        """
        reason = self._finding(op, problem, against)
        trial, stored = trials.get(self.arch), verdicts_in_force().get(self.arch, ())
        if (trial or stored) and _is_open(reason):
            case, batch = case_of(problem, against), batch_of(problem)
            verdicts = [each for each in stored if each.holds_for(op, case)]
            if (trial or verdicts) and _is_open(_on_hopper(op, problem, against)):
                reason = judge(verdicts, batch, reason)
                if trial:
                    size = None if batch is UNCOUNTED else batch.fixed
                    trial.asked.add(Question(op, case, size, reason is None))
        if isinstance(reason, Untimed):
            return f"{reason} ({self._remedies(op, problem, against)})"
        return reason

    def _finding(self, op: str, problem: Problem, against: Baseline) -> str | None:
        """Where the op was never timed, Hopper's finding holds if it is portable."""
        if self.is_measured and (finding := MEASURED[self.arch].findings.get((op, against))):
            return finding.loses(problem)
        finding = sm_90.MEASURED.findings[op, against]
        if finding.portable and self.capability >= _OLDEST:
            return finding.loses(problem)
        if self.arch in MEASURED and not self.is_measured:
            return Untimed(f"FUSION_PASSES_SHIPPED sets aside what was timed on {self.arch}")
        known = "not known to be faster" if finding.portable else _ONLY_ON_HOPPER
        return Untimed(f"{known} on {self.arch}")

    def _remedies(self, op: str, problem: Problem, against: Baseline) -> str:
        in_vllm = problem.captured or against not in _IN_BOTH_HOSTS
        force = f"{'FUSION_PASSES_FORCE=1' if in_vllm else 'force=True'} fuses it anyway"
        tokens = problem.tokens.fixed or 1  # Only in vLLM does a symbolic count compare unguarded.
        batch = (problem.requests and problem.requests.fixed) or 1
        is_tuned = (
            (self.capability or self.arch.startswith("gfx"))
            and against is not Baseline.VLLM_OP
            and max(tokens, batch) <= DECODE_TOKENS
            and (not problem.captured or problem.tokens.may_be_at_most(DECODE_TOKENS))
            and _is_open(_on_hopper(op, problem._replace(tokens=Count(tokens)), against))
        )
        dtype = str(problem.dtype).removeprefix("torch.")
        flags = " --host vllm" * in_vllm + f" --dtype {dtype}" * (dtype in ("float16", "float32"))
        return f"`fusion-passes tune MODEL{flags}` times it in a decode; " * bool(is_tuned) + force

    def most_tokens(self, op: str, problem: Problem = _ANY, *, against: Baseline) -> int:
        """The largest decode batch up to which `op` pays, for a caller that sees many batches."""
        for tokens in range(DECODE_TOKENS):
            if self.loses(op, problem._replace(tokens=Count(tokens + 1)), against=against):
                return tokens
        return DECODE_TOKENS

    @property
    def capability(self) -> int:
        """The compute capability of an NVIDIA card (90 for Hopper); 0 for anything else."""
        return int(self.arch[3:]) if self.arch.startswith("sm_") else 0

    @property
    def is_interpreter(self) -> bool:
        """Triton's interpreter, whose cost is per operation and not per element."""
        return self.arch == "cpu"

    @property
    def is_measured(self) -> bool:
        return self.arch in MEASURED and uses_shipped()

    @property
    def has_large_tiles(self) -> bool:
        """Whether kernels get Hopper's launch settings, and not small ones that fit any card."""
        if self.is_measured:
            return MEASURED[self.arch].large_tiles
        return _SHARED_KB.get(self.arch, 0) >= _SHARED_KB["sm_90"]

    @property
    def sms(self) -> int:
        """Multiprocessors: of the card that was timed, or else this machine's, or a Hopper's."""
        if self.is_measured:
            return MEASURED[self.arch].sms
        if torch.cuda.is_available() and card_of(torch.device("cuda")) == self:
            return torch.cuda.get_device_properties().multi_processor_count
        return sm_90.MEASURED.sms

    @property
    def shared_memory(self) -> int:
        """The bytes that one program may use. An unknown card is given the most that any has."""
        return 1024 * _SHARED_KB.get(self.arch, max(_SHARED_KB.values()))

    @property
    def warp_size(self) -> int:
        return 64 if self.arch.startswith("gfx9") else 32

    @property
    def has_pdl(self) -> bool:
        """Whether a kernel can start before its predecessor ends."""
        return self.capability >= 90

    @property
    def has_fp8(self) -> bool:
        """Whether our kernels can compute with `float8_e4m3fn` there."""
        return self.capability >= 89 or self.is_interpreter

    @property
    def takes_ptx(self) -> bool:
        """Whether it runs the inline PTX with which kernels round and take a fast tanh."""
        return self.capability >= 80

    @property
    def has_flash_attention(self) -> bool:
        """Whether PyTorch's FlashAttention runs there."""
        return 80 <= self.capability <= 121

    @property
    def widest_cudnn_head(self) -> int:
        """Up to this head size, PyTorch prefers cuDNN's attention to FlashAttention there."""
        return {90: 256, 100: 128, 103: 128}.get(self.capability, 0)


HOPPER = Card("sm_90")


def most_tokens_on_hopper(op: str, *, against: Baseline) -> int:
    """`Card.most_tokens` by the shipped finding alone, for a limit that holds on every card."""
    sizes = range(DECODE_TOKENS)
    return next((n for n in sizes if _on_hopper(op, Problem(Count(n + 1)), against)), len(sizes))


def _on_hopper(op: str, problem: Problem, against: Baseline) -> str | None:
    return sm_90.MEASURED.findings[op, against].loses(problem)


def _is_open(reason: str | None) -> bool:
    return reason is None or isinstance(reason, Untimed)


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(device.type)
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Card(properties.gcnArchName.split(":")[0])
    return Card(f"sm_{properties.major}{properties.minor}")
