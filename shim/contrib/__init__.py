"""The parts of `apex.contrib` that public code uses. As in Apex, each is imported by its own name."""
