"""Adapters that step Gymnasium environments and board games in batches, behind `BatchedEnvironments`."""
