"""Watching operators as they run: profiles, and the check that ranks make the same calls."""
