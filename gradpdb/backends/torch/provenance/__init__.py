"""Where each non-finite element of the forward pass came from, and how values are read."""
