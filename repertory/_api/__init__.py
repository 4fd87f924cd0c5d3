"""What `import repertory` offers: train, load, the run handle, agents and the replay client."""
