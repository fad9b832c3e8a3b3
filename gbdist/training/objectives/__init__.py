"""The losses that a fit can minimise."""
