"""Code shared by the backends that load weights themselves. The engines run in a worker process."""
