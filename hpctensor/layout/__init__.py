"""Who holds what: placements, mesh geometry, specs and box arithmetic. No MPI and no data."""
