"""A failure as text, JSON, HTML or a dump."""
