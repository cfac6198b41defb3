"""For testing rules: a backend that keeps graphs, snapshots, and assertions."""

from fusion_passes.testing.accuracy import assert_accurate, relative_error
from fusion_passes.testing.assertions import as_float64, assert_counts, assert_same_results
from fusion_passes.testing.backend import RecordingBackend, copy_of
from fusion_passes.testing.snapshots import assert_snapshot, snapshot

__all__ = [
    "RecordingBackend",
    "as_float64",
    "assert_accurate",
    "assert_counts",
    "assert_same_results",
    "assert_snapshot",
    "copy_of",
    "relative_error",
    "snapshot",
]
