"""Scoring weights: the evaluator role, episodes, matches, Elo ratings and videos."""
