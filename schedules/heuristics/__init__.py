"""Which tiling to try first: the candidates, the cost model, and the shortlist for a weight."""
