"""Follow training from step to step: the history of norms, and the checks for silent failures."""
