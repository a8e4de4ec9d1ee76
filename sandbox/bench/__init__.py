"""`make bench`: nightly beside the usual ways of doing its job. docs/performance.md has the method."""
