"""Models and training engines: the only package that loads torch."""
