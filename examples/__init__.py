"""Runnable examples. The matrix and the benchmarks import the search network from here."""
