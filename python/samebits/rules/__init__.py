"""Rules, which say which layers get which formats."""
