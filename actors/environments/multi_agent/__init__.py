"""Environments with several agents: PettingZoo's and OpenSpiel's behind one interface, and batches of them."""
