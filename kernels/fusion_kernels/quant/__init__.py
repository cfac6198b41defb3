"""Quantising activations to FP8 or INT8, alone or after a norm or a gate."""
