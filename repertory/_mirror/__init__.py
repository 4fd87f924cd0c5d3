"""A run's mirror: its copy in a shared folder or a bucket, from which it can be watched and continued."""
