"""What stagepipe is compared with."""
