"""QK-norm, RoPE and the KV-cache write: two ops on one kernel."""
