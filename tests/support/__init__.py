"""What the tests and benchmarks share: fakes of the outside world, and ways to run real processes."""
