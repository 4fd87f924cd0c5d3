"""What algorithms, games and the runtime see of each other."""
