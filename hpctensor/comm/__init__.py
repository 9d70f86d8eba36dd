"""Meshes, transfers, reductions and start-up checks: the only part that touches MPI."""
