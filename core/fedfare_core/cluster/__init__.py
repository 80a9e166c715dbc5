"""What the operator, a job's pods, billing and the CLI agree on."""
