"""What a running sweep tells its user."""
