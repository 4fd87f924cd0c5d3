"""The commands that do more than call the Python API."""
