"""Session, which runs a graph."""
