"""Multi-head latent attention: its cache write, dense and sparse attention, and top-k."""
