"""What keeps several processes in agreement."""
