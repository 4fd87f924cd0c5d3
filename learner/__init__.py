"""The learner: its loop, prefetching, the update itself, published weights, checkpoints and the log."""
