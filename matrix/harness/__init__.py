"""What the families share: programs, the two players that run them, the comparison and the report."""
