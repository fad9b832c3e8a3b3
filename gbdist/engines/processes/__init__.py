"""Runs each rank in a fresh Python process. The caller holds the store and is no rank itself."""
