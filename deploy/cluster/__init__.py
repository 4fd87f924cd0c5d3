"""From a list of ssh hosts to a Ray cluster with Repertory on it, and back."""
