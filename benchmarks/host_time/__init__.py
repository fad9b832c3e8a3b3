"""The host's share of a tree on GPUs, measured with no GPU."""
