"""Installs Repertory on ssh hosts and joins them into a Ray cluster, and takes that cluster down."""
