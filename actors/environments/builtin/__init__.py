"""The environments that come with Repertory."""
