"""Which rank does what. Pure functions: no tensors and no process group."""
