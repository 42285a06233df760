"""The kinds of failure that end a command with one message and no traceback."""


class UserError(ValueError):
    """A mistake in what was asked for. The message names the cause and the way out."""

    exit_status = 2


class RunError(RuntimeError):
    """Work that was asked for correctly and could not be done, such as on a full disk."""

    exit_status = 1


class NotANumberError(RunError):
    """A model's output is NaN, because its weights have diverged or its precision is too low."""


class Interrupted(KeyboardInterrupt):
    """A run that a signal ended in good order, with its state saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number
