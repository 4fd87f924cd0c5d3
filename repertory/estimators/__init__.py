"""Returns, advantages and targets, as pure batched functions."""
