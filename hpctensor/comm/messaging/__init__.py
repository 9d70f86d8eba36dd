"""Messages between single ranks, for pipelines and rpc."""
