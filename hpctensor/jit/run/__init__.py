"""Running a scheduled segment on blocks."""
