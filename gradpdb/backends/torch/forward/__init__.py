"""The hooks of the forward pass. They fill `record/`, and hand bad results to `provenance/`."""
