"""The one wrapper of the engine; a backward pass, its hooks and its graph."""
