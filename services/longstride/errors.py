"""The error that users are meant to read."""


class SetupError(Exception):
    """The server cannot start as asked. The message names the cause and is shown as it is."""
