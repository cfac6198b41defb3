"""Attention over dense, paged and packed keys, on one online-softmax core."""
