"""Three ways to compute the same client updates as a plain PyTorch loop."""
