"""Scoring weights. `play` is the one game loop, each kind of task has a `Mode`, and `evaluator` is the role."""
