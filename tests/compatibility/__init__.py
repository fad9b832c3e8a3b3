"""What released versions trained, wrote and offered, which every later one must match."""
