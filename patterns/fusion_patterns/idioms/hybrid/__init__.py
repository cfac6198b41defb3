"""The decode steps of gated delta nets and of Mamba2."""
