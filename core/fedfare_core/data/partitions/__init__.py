"""Ways to deal training rows out to clients."""
