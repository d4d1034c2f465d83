"""`predict`: score texts in this process, without a database."""

from dataclasses import asdict

import click

from scoreline.cli import options
from scoreline.cli.output import print_json, print_table, truncate_text
from scoreline.errors import InputError

_EXPLAINED_WORD_COUNT = 8


@click.command(short_help="Score a few texts without storing the results.")
@click.argument("texts", metavar="TEXT...", nargs=-1, required=True)
@click.option("--explain", is_flag=True, help="Show the most influential words: + supports the label, - opposes it.")
@options.combine_options(options.model, options.device, options.as_json)
def predict(texts: tuple[str, ...], explain: bool, model: str | None, device: str, as_json: bool) -> None:
    """Print each TEXT's label and probability, one per line."""
    from scoreline.scorer import Scorer

    scorer = Scorer(model, device)
    scores = scorer.score(texts)
    rows = []
    for index, (text, label) in enumerate(zip(texts, scores.labels, strict=True)):
        probabilities = dict(zip(scorer.labels, scores.probabilities[index].tolist(), strict=True)) if label else None
        probability, reason = probabilities and probabilities[str(label)], scores.reasons.get(index)
        truncated = bool(scores.truncated[index])
        words = scorer.explain(text).get_top_words(_EXPLAINED_WORD_COUNT) if explain else []
        if as_json:
            fields = {"label": label, "probability": probability, "probabilities": probabilities}
            explanation = {"words": list(map(asdict, words))} if explain else {}
            print_json({"text": text, **fields, "truncated": truncated, "reason": reason, **explanation})
        else:
            detail = reason or f"{probability:.3f}{' (truncated)' if truncated else ''}"
            rows.append([label or "rejected", detail, truncate_text(text)])
            rows += [["", f"{word.weight:+.2f}", f"  {truncate_text(word.text)}"] for word in words]
    print_table(rows)
    if len(scores.reasons) == len(texts):
        raise InputError("Nothing was scored.")
