"""shim beside torch.amp and float32, in one run: `python -m benchmarks --help`."""
