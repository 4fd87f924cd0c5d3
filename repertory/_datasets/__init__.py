"""Data sets in Minari's format: recording them from a checkpoint, and filling a run's replay from them."""
