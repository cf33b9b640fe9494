"""Random sequences of API calls, checked against the oracle."""
