"""scripts/install selects the required interpreter. A uv stub records the installations, so nothing is downloaded."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BASE_PYTHON = Path(sys.executable).resolve()


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


class Checkout:
    """A copy of the scripts. Its PATH starts with a `python3` and a `python3.14` that fail, as pyenv's shims can."""

    def __init__(self, directory):
        self.directory = directory
        shutil.copytree(ROOT / "scripts", directory / "scripts")
        for name in ".python-version", "pyproject.toml", "requirements.lock":
            shutil.copy(ROOT / name, directory)
        for name in "python3", "python3.14":
            write_program(directory / "shims" / name, "exit 127")
        (directory / "bin").mkdir()
        for name in "bash", "cat", "cksum", "dirname", "grep", "rm":
            (directory / "bin" / name).symlink_to(shutil.which(name))
        self.stub_uv("exit 1")

    def stub_uv(self, find_python_body):
        body = f'echo "$*" >>uv.log; if [ "$1 $2" = "python find" ]; then {find_python_body}; fi'
        write_program(self.directory / "bin/uv", body)

    def add_python_to_path(self):
        (self.directory / "bin/python3.14").symlink_to(BASE_PYTHON)

    def run_install_script(self, *arguments, **variables):
        environment = {"PATH": f"{self.directory}/shims:{self.directory}/bin", **variables}
        command = [self.directory / "scripts/install", *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    def list_uv_calls(self, prefix):
        return [line for line in (self.directory / "uv.log").read_text().splitlines() if line.startswith(prefix)]

    def get_venv_python(self):
        return (self.directory / ".venv/bin/python").resolve()


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "a clone")


def test_a_venv_of_another_version_is_replaced_using_the_interpreter_on_path(checkout):
    checkout.add_python_to_path()
    write_program(checkout.directory / ".venv/bin/python", "exit 1")

    assert checkout.run_install_script().returncode == 0

    assert checkout.get_venv_python() == BASE_PYTHON
    (call,) = checkout.list_uv_calls("")
    assert call.endswith("--constraint requirements.lock .")


def test_uv_provides_an_interpreter_that_is_not_on_path(checkout):
    checkout.stub_uv(f'echo "{BASE_PYTHON}"')
    assert checkout.run_install_script().returncode == 0
    assert checkout.list_uv_calls("python install") == ["python install --no-bin 3.14"]
    assert checkout.get_venv_python() == BASE_PYTHON


@pytest.mark.parametrize(
    ("variables", "message"),
    [({}, "Cannot find or download Python 3.14"), ({"PYTHON": "python3"}, "PYTHON=python3 is not CPython 3.14")],
)
def test_without_an_interpreter_the_existing_venv_is_kept(checkout, variables, message):
    write_program(checkout.directory / ".venv/bin/python", "exit 1")
    result = checkout.run_install_script(**variables)
    assert result.returncode == 1
    assert message in result.stderr
    assert checkout.get_venv_python().is_file()


def test_an_editable_installation_is_repeated_only_when_it_is_out_of_date(checkout):
    checkout.add_python_to_path()

    def install_and_count(*arguments):
        assert checkout.run_install_script(*arguments).returncode == 0
        return len(checkout.list_uv_calls("pip install"))

    assert install_and_count("--editable", ".") == 1
    assert install_and_count("--editable", ".") == 1
    (checkout.directory / "requirements.lock").write_text("numpy==2.5.0\n")
    assert install_and_count("--editable", ".") == 2
    assert install_and_count() == 3
    assert install_and_count() == 4
    assert install_and_count("--editable", ".") == 5
