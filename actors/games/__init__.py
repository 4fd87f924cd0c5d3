"""Implementations of `protocol.interfaces.game.Game`: OpenSpiel's games, compiled ones, and a user's own."""
