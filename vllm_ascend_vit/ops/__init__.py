"""Each op's reference, and the self-check that picks a kernel for it."""
