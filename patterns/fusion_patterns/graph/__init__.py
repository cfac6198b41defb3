"""Reading nodes, layouts and arithmetic. Nothing here changes a graph."""
