"""Finding quantisers and products with 8-bit weights, and fusing them with their neighbours."""
