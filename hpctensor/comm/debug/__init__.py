"""Watching ranks: the watchdog, the divergence check, and the counts and source lines of profiles."""
