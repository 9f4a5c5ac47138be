"""QTensor, observers, the range search and packed tables."""
