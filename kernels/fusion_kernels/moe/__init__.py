"""Mixtures of experts: routing, sorting tokens by expert, and the experts themselves."""
