"""slmgate.yaml as typed values."""
