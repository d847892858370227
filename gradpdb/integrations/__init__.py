"""gradpdb inside other tools. Each module imports its tool; this one imports none."""
