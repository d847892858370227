"""Several ranks: values that came through a collective, and which rank has the cause."""
