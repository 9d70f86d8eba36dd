"""A job's start and end: loading MPI, sharing cores and GPUs, signals and failure."""
