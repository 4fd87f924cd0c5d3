"""How messages travel: their encoding, the sockets, the keys and the replay client."""
