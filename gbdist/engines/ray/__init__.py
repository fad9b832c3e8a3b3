"""Training on Ray actors, and lazy prediction with Ray Data."""
