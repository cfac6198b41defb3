"""Lightning attention, and the gated norm that follows it."""
