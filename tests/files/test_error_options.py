"""Errors and notes carry option names as data, so that each interface renders its own spelling."""

import pickle

import pytest

from scoreline.errors import InputError, Message, Option, render_message
from scoreline.files.review_file import ReviewFile


def format_parameter(name):
    return f"<{name}>"


@pytest.mark.parametrize(
    ("name", "content", "option_names"),
    [
        ("r.csv", "body,comment\na,b\n", ["text_column"]),
        ("r.csv", "x,y\na,b\n", ["text_column"]),
        ("r.csv", "x\na\n", ["text_column", "format"]),
        ("r.csv", "id,review_id,text\n1,2,a\n", ["id_column"]),
        ("r.csv", b"text\ncaf\xe9\n", ["encoding"]),
        ("r.json", "[oops]", ["format"]),
    ],
)
def test_file_error_renders_options_as_flags_or_parameters(write_file, name, content, option_names):
    with pytest.raises(InputError) as raised:
        ReviewFile(write_file(name, content))
    expected = str(raised.value)
    for option_name in option_names:
        flag = "--" + option_name.replace("_", "-")
        assert flag in expected
        expected = expected.replace(flag, f"<{option_name}>")
    assert raised.value.render_message(format_parameter) == expected


def test_note_renders_options_as_flags_or_parameters(write_file):
    [note] = ReviewFile(write_file("r.csv", "title,text\na,b\n")).notes
    assert note.endswith("pass --title-column title.")
    assert render_message(note, format_parameter).endswith("pass <title_column> title.")


def test_column_name_that_resembles_a_flag_is_not_rendered(write_file):
    with pytest.raises(InputError) as raised:
        ReviewFile(write_file("r.csv", "--format,{y}\na,b\n"))
    assert '"--format" and "{y}"' in raised.value.render_message(format_parameter)


def test_plain_string_is_rendered_unchanged():
    assert InputError("No --flag.").render_message(format_parameter) == "No --flag."
    assert render_message("No --flag.", format_parameter) == "No --flag."


def test_options_survive_pickling():
    error = pickle.loads(pickle.dumps(InputError(Message("Set ", Option("id_column"), "."))))
    assert (str(error), error.render_message(format_parameter)) == ("Set --id-column.", "Set <id_column>.")


def test_nested_message_retains_its_options():
    cause = InputError(Message("Set ", Option("format"), "."))
    error = InputError(Message(cause.message, " Retry."))
    assert (str(error), error.render_message(format_parameter)) == ("Set --format. Retry.", "Set <format>. Retry.")
