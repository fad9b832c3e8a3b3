"""Signs that valid input does not mean what the user thinks. No check changes a result."""
