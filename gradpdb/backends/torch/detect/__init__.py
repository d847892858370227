"""Notice that something needs explaining. There is one file for each sort of symptom."""
