"""What profiles and the divergence check need from below: counts, source lines and gathers."""
