"""What every part shares: the FLJob, data, algorithms, records and the store."""
