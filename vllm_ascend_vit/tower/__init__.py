"""The forward pass, once, for all hosts and devices."""
