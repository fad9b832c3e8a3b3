"""Saving the rounds of a fit, and resuming from them."""
