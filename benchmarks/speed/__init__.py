"""Repertory's side of compare.py, which runs each of these in a process of its own."""
