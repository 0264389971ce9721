"""What a search found, saved and may have lost, from any trial log."""
