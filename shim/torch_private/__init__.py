"""Every use of a private torch name lives in this package, and each has a test in tests/torch_private."""
