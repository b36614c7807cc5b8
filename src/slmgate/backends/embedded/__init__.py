"""What the backends that load weights themselves have in common. The engines run in a worker process."""
