"""The ways into the prompt from a running program."""


def failed_in_scope(error: BaseException, prompt: bool) -> None:
    """A failure is leaving a `record` or `debug` block."""
