"""The exceptions that end a command with one message and no traceback."""


class UserError(ValueError):
    """The user's input has a mistake. The message names the cause and says how to fix it."""

    exit_status = 2


class RunError(RuntimeError):
    """The request was valid, but the work failed, for example because the disk is full."""

    exit_status = 1


class NotANumberError(RunError):
    """A model's output is NaN, because its weights have diverged or its precision is too low."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, and the run saved its state before it stopped."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number
