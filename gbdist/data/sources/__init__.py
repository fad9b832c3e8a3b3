"""`Dataset`, and the reading of its rows in batches."""
