"""Statistics that depend on the order of all ranks' rows, found without reading the rows."""
