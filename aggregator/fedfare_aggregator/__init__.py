"""The round loop, its checkpoints, and the service that runs it on a cluster."""
