"""What ``optim.LBFGS`` and ``scipy.optimize`` share: vectors, the L-BFGS history and the line search."""
