"""Runs a job on this machine: workers are processes, and the store is the run folder."""
