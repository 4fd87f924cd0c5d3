"""What people see of one run: its console, its live screen and its score chart."""
