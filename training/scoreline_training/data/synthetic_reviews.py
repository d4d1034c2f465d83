"""Generate synthetic reviews of products, apps and venues from the phrases in `text/everyday.txt`.

They add the product vocabulary and emoji that film reviews lack. Each label is known by construction.
"""

import functools
import random
from collections.abc import Iterator
from importlib.resources import files

_CLAUSE_COUNTS = (1, 1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 6)
_POLARITY_NAMES = ("bad", "good")
_INTENSIFIERS = ("", "", "", "", "very ", "really ", "so ", "super ", "pretty ", "extremely ", "absolutely ", "quite ")
_NEGATORS = ("not ", "not ", "not very ", "not that ", "not at all ", "not so ", "never ", "not really ")
_NEGATED_COPULAS = ("isn't", "wasn't", "doesn't feel", "doesn't look", "didn't seem", "never gets", "was never")
_NEGATED_AUXILIARIES = ("doesn't", "does not", "didn't", "did not", "won't", "will not", "would not")
_CLAUSE_SEPARATORS = (". ", ". ", ". ", ", ", ", ", "! ", " ", " and ", " - ", "... ", "!! ")


@functools.cache
def _load_phrases() -> dict[str, list[str]]:
    """Return the phrases in `text/everyday.txt`, by section name."""
    sections: dict[str, list[str]] = {}
    for line in (files(__package__) / "text/everyday.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            section = sections.setdefault(line.strip("[]"), [])
        elif line and not line.startswith("#"):
            section += line.split("|")
    return sections


@functools.cache
def load_llm_generated_reviews() -> list[tuple[str, int]]:
    """Return the `(text, star_rating)` pairs in `text/reviews.tsv`, which a language model wrote and labelled."""
    lines = (files(__package__) / "text/reviews.tsv").read_text(encoding="utf-8").split("\n")
    return [(line[2:], int(line[0])) for line in lines if line and not line.startswith("#")]


def generate_synthetic_reviews(count: int, seed: int) -> Iterator[tuple[str, int]]:
    """Yield `count` pairs of a review and its polarity: 0 for negative and 1 for positive."""
    rng = random.Random(seed)
    for index in range(count):
        polarity = index % 2
        clauses = [_generate_clause(rng, polarity) for _ in range(rng.choice(_CLAUSE_COUNTS))]
        for _ in range(len(clauses)):
            if rng.random() < 0.4:
                clauses.insert(rng.randint(0, len(clauses)), rng.choice(_load_phrases()["neutral"]))
        if len(clauses) > 2 and rng.random() < 0.2:
            clauses[0] = f"{_generate_clause(rng, 1 - polarity)} but {clauses[0]}"
        text = "".join(clause + rng.choice(_CLAUSE_SEPARATORS) for clause in clauses[:-1])
        yield text + clauses[-1] + rng.choice(("", "", ".", ".", "!")), polarity


def _generate_clause(rng: random.Random, polarity: int) -> str:
    def sample_phrase(section: str) -> str:
        """Each section lists its most frequent phrases first, so sampling is skewed toward low indices."""
        options = _load_phrases()[section]
        return options[int(len(options) * rng.random() ** rng.choice((1, 1, 6)))]

    def choose_one(*options: str) -> str:
        return rng.choice(options)

    polarity_name, opposite_name = _POLARITY_NAMES[polarity], _POLARITY_NAMES[1 - polarity]
    is_negated = rng.random() < 0.3
    modifier, word_polarity = (
        (choose_one(*_NEGATORS), opposite_name) if is_negated else (choose_one(*_INTENSIFIERS), polarity_name)
    )
    subject = choose_one(
        "it",
        "this",
        f"the {sample_phrase('things')}",
        f"the {sample_phrase('things')}",
        f"this {sample_phrase('things')}",
    )
    template_draw = rng.random()
    if template_draw < 0.33:
        return rng.choice(_load_phrases()[f"{polarity_name} remarks"])
    if template_draw < 0.40:
        return sample_phrase(f"{polarity_name} emoji") * rng.choice((1, 1, 1, 2, 3))
    if template_draw < 0.81:
        quality = sample_phrase(f"{word_polarity} qualities")
        simple_forms = f"{modifier}{quality}", f"{subject} {choose_one('is', 'was')} {modifier}{quality}"
        if is_negated:
            negated_phrase = f"{choose_one(*_NEGATED_COPULAS)} {quality}{choose_one('', '', ' at all')}"
            return choose_one(*simple_forms, negated_phrase, f"{subject} {negated_phrase}")
        return choose_one(*simple_forms, f"{modifier}{quality} {sample_phrase('things')}")
    if template_draw < 0.86:
        mood = f"{choose_one('', 'i am ', 'we were ')}{modifier}{sample_phrase(f'{word_polarity} moods')}"
        return choose_one(mood, f"{mood} with {subject}")
    if template_draw < 0.92:
        verb = sample_phrase(f"{opposite_name} verbs")
        negated_phrase = (
            f"never {verb}s" if " " not in verb and is_negated else f"{choose_one(*_NEGATED_AUXILIARIES)} {verb}"
        )
        return choose_one(negated_phrase, f"{subject} {negated_phrase}")
    if template_draw < 0.96:
        modifier = (
            choose_one("don't ", "do not ", "didn't ", "would not ") if is_negated else choose_one("", "", "really ")
        )
        return f"i {modifier}{sample_phrase(f'{word_polarity} feelings')} {subject}"
    modifier = (
        choose_one("no", "had no", "zero", "without any")
        if polarity
        else choose_one("constant", "so many", "nothing but")
    )
    return f"{modifier} {sample_phrase('faults')}"
