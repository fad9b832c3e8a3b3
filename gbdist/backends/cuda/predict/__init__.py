"""What predictions on a GPU keep between calls, and what they return."""
