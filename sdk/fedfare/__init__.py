"""Train and price federated learning jobs."""
