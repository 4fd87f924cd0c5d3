"""Training one set of networks on several tasks."""
