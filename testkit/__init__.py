"""Models and mock engines that the tests, the benchmarks and the surveys share. Not installed."""
