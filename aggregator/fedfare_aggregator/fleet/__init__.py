"""Simulated devices on a virtual clock. Nothing waits, and nothing grows with the population."""
