"""Where a CPU fit's time goes, what limits each stage, and what would limit it on many cores."""
