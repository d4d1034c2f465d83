"""The steps of `generate.py` that import scoreline, and so run in a subprocess with the release on its path.

Usage: python -m tests.compatibility.release_steps FUNCTION JSON_ARGUMENTS RESULT_FILE
"""

import json
import sys
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import click
import sqlalchemy as sa

import scoreline
from tests.compatibility import scenario
from tests.compatibility.interfaces import list_cli_flags, load_cli


class InterruptedUploadError(Exception):
    pass


def get_package_paths():
    return [import_module(name).__file__ for name in ("scoreline", "scoreline_schema", "scoreline_training")]


def create_models():
    """Write `models/` and `interrupted/` in the current directory. Return the golden values of training."""
    from tests.compatibility import training

    training.write_training_inputs()
    two_labels, bert = f"--data {training.TWO_LABEL_DATA}", f"import {training.BERT_DIRECTORY} --language any"
    commands = {
        "ngram": f"train ngram --data {training.THREE_LABEL_DATA}",
        "words": f"train cnn {two_labels} --embedding 8 --filters 8 --dense 8 --max-tokens 32 --excerpts 0",
        "bag": f"train average {two_labels} --embedding 8 --dense 8 --max-tokens 32",
        "subwords-numba-int8": f"{bert} --engine numba --precision int8",
        **{f"subwords-{name}": f"{bert} --engine onnxruntime --precision {name}" for name in ("int8", "fp32", "fp16")},
        "cascade": f"cascade models/bag models/subwords-numba-int8 {two_labels} --share 0.5",
    }
    for name, command in commands.items():
        training.run_command(f"{command} --out models/{name}")
    # A batch holds one second of work, so this splits `scenario.REVIEWS` into batches of about four.
    manifest_path = Path("models", scenario.ACTIVE_MODEL, "manifest.json")
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_bytes()) | {"bytes_per_second": 2000.0}))
    return {
        "models": {name: scenario.score_texts(Path("models", name)) for name in commands},
        "checkpoint_paths": {each: training.find_checkpoint_paths(each) for each in training.CHECKPOINT_COMMANDS},
        "step_after_checkpoint": training.train_past_checkpoint("interrupted"),
        "cli_flags": list_cli_flags(),
    }


def get_model_ids(model_directories):
    with scoreline.Client() as client:
        return [client.submit(scenario.TEXTS, model=path).status().model_id for path in model_directories]


def submit_finished_jobs():
    """Submit two versions of some reviews, the second with three labels and a rejection that replaces a score."""
    edits = [
        {"id": "r-0", "text": scenario.TEXTS[1], "version": 100, "metadata": {"tags": ["é", None], "stars": 1.5}},
        {"id": "r-1", "text": "", "version": 100},
        {"id": "r-2", "text": scenario.TEXTS[0], "version": 0},
        {"text": 17},
    ]
    with scoreline.Client() as client:
        client.submit(scenario.REVIEWS[:7], source="history", key="first", keep_text=True).wait(60)
        client.submit(edits, source="history", model="ngram", priority="high").wait(60)
        client.submit(scenario.TEXTS[:2]).wait(60)


def submit_unfinished_jobs():
    """With no worker running, leave a pending job, a cancelled job and an interrupted keyed upload."""

    def iterate_until_interrupted():
        yield from scenario.REVIEWS[:40]
        raise InterruptedUploadError

    with scoreline.Client() as client:
        client.submit(scenario.REVIEWS[:14], source="pending", keep_text=True)
        client.submit(scenario.REVIEWS[:7], source="cancelled").cancel()
        with suppress(InterruptedUploadError):
            scenario.submit_keyed_reviews(client, iterate_until_interrupted())


def interrupt_file_scoring():
    """Run `scoreline score`, and raise KeyboardInterrupt in it between two statements once a batch has been scored."""
    interrupted = threading.Event()

    @sa.event.listens_for(sa.Engine, "engine_connect")
    def interrupt_once(connection):
        if threading.current_thread() is not threading.main_thread() or interrupted.is_set():
            return
        with connection.begin():
            scored_count = connection.scalar(sa.text("SELECT max(scored) FROM scoreline_jobs WHERE source = 'file'"))
        if scored_count:
            interrupted.set()
            connection.close()
            raise KeyboardInterrupt

    with suppress(click.Abort):
        load_cli().main(scenario.SCORE_FILE_COMMAND, standalone_mode=False)


if __name__ == "__main__":
    function_name, arguments, result_file = sys.argv[1:]
    Path(result_file).write_text(json.dumps(globals()[function_name](*json.loads(arguments))))
