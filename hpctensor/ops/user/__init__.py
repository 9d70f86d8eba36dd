"""Running the user's own functions on blocks."""
