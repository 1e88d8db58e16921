"""Times wscnet-cuda beside its rivals. docs/performance.md has the method and the results."""
