"""The matcher, the reversible rewriter, and the stages that run rules."""
