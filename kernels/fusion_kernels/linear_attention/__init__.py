"""Linear attention: its recurrences, the convolution before them and the gated norm after."""
