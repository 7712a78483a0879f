"""Times fastattn beside its peers. `fastattn bench` and benchmarks/ share this package."""
