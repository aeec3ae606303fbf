"""Near-duplicates and bursts, which must share a fold. docs/duplicates.md has the method and its limits."""
