"""What every op shares: its registration, launch plans, call sites and device functions."""
