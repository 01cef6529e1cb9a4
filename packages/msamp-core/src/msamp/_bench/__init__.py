"""The GPT, timing and races that the command, the benchmarks and the tests share."""
