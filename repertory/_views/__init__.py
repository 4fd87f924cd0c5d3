"""What people see of a run: its console, its live screen, its charts and its report."""
