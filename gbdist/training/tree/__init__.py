"""Growing one tree, on any device and in any group."""
