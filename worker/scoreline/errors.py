"""The exceptions that scoreline raises. Each message names the cause and the fix, and contains no password.

A message that refers to an option carries the option's name as data, so that each interface can use its own spelling:

    error = InputError(Message("Choose one with ", Option("text_column"), "."))
    str(error)                                                  # 'Choose one with --text-column.'
    error.render_message(lambda name: f"the parameter {name}")  # 'Choose one with the parameter text_column.'

The function `render_message` does the same for a message that is not an exception, such as one of `RowFile.notes`.

An f-string loses the options. To re-raise an error with more text, nest its message:

    raise InputError(Message(error.message, " The job is incomplete."))
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

# Maps an `Option.name` to one interface's spelling of that option.
type OptionFormatter = Callable[[str], str]


@dataclass(frozen=True, slots=True)
class Option:
    """A reference to an option inside a `Message`. Its string form is the CLI flag."""

    name: str  # in snake_case, as in the Python and HTTP APIs: "text_column"

    def __str__(self) -> str:
        return f"--{self.name.replace('_', '-')}"


class Message(str):
    """The concatenation of `parts`, with each `Option` as a CLI flag. It retains `parts` for `render_message`.

    String operations return a plain `str`, which has lost the options, so extend a `Message` by nesting it in another.
    """

    parts: tuple[str | Option, ...]

    def __new__(cls, *parts: str | Option) -> Self:
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message


def render_message(message: str, format_option: OptionFormatter) -> str:
    """Return `message` with each `Option` spelled as `format_option(name)`. A plain string is returned unchanged."""
    if not isinstance(message, Message):
        return message
    return "".join(
        format_option(part.name) if isinstance(part, Option) else render_message(part, format_option)
        for part in message.parts
    )


class ScorelineError(Exception):
    """The base class of the errors that the CLI reports without a traceback."""

    @property
    def message(self) -> str:
        """Equal to `str(self)`, but retains the options if the error was raised with a `Message`."""
        match self.args:
            case [Message() as message]:
                return message
            case _:
                return str(self)

    def render_message(self, format_option: OptionFormatter) -> str:
        """Return `str(self)`, with each `Option` spelled as `format_option(name)` instead of as a CLI flag."""
        return render_message(self.message, format_option)


class InputError(ScorelineError, ValueError):
    """A file, an argument or a whole submission is invalid. A single invalid review is a `Rejection` instead."""


class KeyConflictError(InputError):
    """An idempotency key was already used with different reviews or options."""


class SettingsError(ScorelineError):
    """A URL is missing or invalid, or a server's configuration is incompatible with scoreline."""


class WrongServerError(SettingsError):
    """A server belongs to another database or release, so using it could lose or misroute reviews."""


class UnreachableError(ScorelineError, ConnectionError):
    """A server did not respond. A retry may succeed."""


class ModelError(ScorelineError):
    """A model is missing or corrupt, or does not reproduce the sample scores in its manifest."""


class DeviceError(ScorelineError):
    """The requested device cannot run models."""


class JobError(ScorelineError):
    """A job does not exist, or its state does not allow the requested operation."""
