"""Products and stencils: sums over a shared dim."""
