"""What every process of a run needs: its seeds, its health, and the role that it hosts."""
