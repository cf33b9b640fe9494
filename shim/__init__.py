"""Mixed precision with the API of NVIDIA Apex: ``import shim as amp``."""
