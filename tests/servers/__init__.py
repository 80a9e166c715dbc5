"""Real Redis, MinIO and Kubernetes API servers on loopback, from `infra/install-servers`."""
