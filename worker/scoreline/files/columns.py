"""Map an input's columns to the fields of a review: text, id, title, version and metadata."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from scoreline.errors import InputError, Message, Option

# Returns the first values of the named column.
type ColumnSampler = Callable[[str], Sequence[object]]

# fmt: off
_TEXT_NAMES = {
    "text", "body", "content", "comment", "comments", "review", "reviews", "reviewtext", "reviewstext", "reviewbody",
    "reviewcontent", "commenttext", "customerreview", "customerreviews", "verifiedreview", "verifiedreviews",
}
# fmt: on
# Columns with these names often contain other data, so they apply only if none of `_TEXT_NAMES` matches.
_FALLBACK_TEXT_NAMES = {"feedback", "message", "sentence", "opinion", "tweet"}
_ID_NAMES = {"id", "reviewid", "reviewsid", "commentid"}
_NUMERIC_PATTERN = re.compile(r"\s*[-+]?[\d.,/]+\s*")


@dataclass(frozen=True, slots=True)
class ColumnOptions:
    """The column names that the user specified. `id=""` disables the detection of an id column."""

    text: str | None = None
    id: str | None = None
    title: str | None = None
    version: str | None = None
    keep: Sequence[str] = ()
    metadata: bool = True  # whether a column named "metadata" is used automatically

    def matches_text_column(self, name: str) -> bool:
        """Return whether a column named `name` is a candidate for the text column."""
        if self.text:
            return _normalize_name(name) == _normalize_name(self.text)
        return _normalize_name(name) in _TEXT_NAMES | _FALLBACK_TEXT_NAMES


@dataclass(frozen=True, slots=True)
class Columns:
    """The resolved column names, spelled as in the input."""

    text: str
    id: str | None = None
    title: str | None = None
    version: str | None = None
    metadata: str | None = None  # a column of objects, into which the `keep` columns are merged
    keep: tuple[str, ...] = ()

    @property
    def names_by_field(self) -> dict[str, str]:
        """The column name for each review field that has a column."""
        names = {"text": self.text, "id": self.id, "title": self.title, "version": self.version}
        return {field: name for field, name in {**names, "metadata": self.metadata}.items() if name is not None}

    @property
    def names(self) -> set[str]:
        return {*self.names_by_field.values(), *self.keep}

    def format_summary(self) -> str:
        """Return a sentence that tells the user which columns are used."""
        clauses = [f'{field} from "{name}"' for field, name in self.names_by_field.items()]
        if self.id is None:
            clauses.insert(1, "ids from positions")
        if self.keep:
            clauses.append(f"keeping {format_names(self.keep)}")
        return f"Taking {', '.join(clauses)}."


def resolve_columns(
    names: Sequence[str], options: ColumnOptions, sample_column: ColumnSampler, input_name: str
) -> Columns:
    """Match `options` against `names`, and detect the unspecified columns. `input_name` appears in error messages."""
    title = resolve_column_name(options.title, names, input_name) if options.title else None
    version = resolve_column_name(options.version, names, input_name) if options.version else None
    identifier = resolve_column_name(options.id, names, input_name) if options.id else None
    if options.text:
        text = resolve_column_name(options.text, names, input_name)
    else:
        unassigned_names = [name for name in names if name not in (title, version, identifier)]
        text = _detect_text_column(unassigned_names, sample_column, input_name)
    if options.id is None:
        candidates = [name for name in names if _normalize_name(name) in _ID_NAMES]
        identifier = _get_single_candidate(candidates, "review's id", Option("id_column"), input_name)
    has_objects = "metadata" in names and any(isinstance(value, Mapping) for value in sample_column("metadata"))
    metadata = "metadata" if has_objects and options.metadata else None
    keep = dict.fromkeys(resolve_column_name(name, names, input_name) for name in options.keep)
    return Columns(text, identifier, title, version, metadata, tuple(name for name in keep if name != metadata))


def resolve_column_name(requested_name: str, names: Sequence[str], input_name: str) -> str:
    """Return the entry of `names` that equals `requested_name`, exactly or else ignoring case and punctuation."""
    if requested_name in names:
        return requested_name
    matches = [name for name in names if _normalize_name(name) == _normalize_name(requested_name)]
    if len(matches) != 1:
        raise InputError(
            f'{input_name} has no column called "{requested_name}". Its columns are {format_names(names)}.'
        )
    return matches[0]


def deduplicate_names(names: Iterable[str]) -> list[str]:
    """Append a number to each duplicate name: "text", "text (2)"."""
    original_names = list(names)
    reserved_names, seen_names, unique_names = set(original_names), set(), []
    duplicate_counts = Counter[str]()
    for name in original_names:
        unique_name = name
        while name in seen_names and unique_name in reserved_names:
            duplicate_counts[name] += 1
            unique_name = f"{name} ({duplicate_counts[name] + 1})"
        seen_names.add(name)
        reserved_names.add(unique_name)
        unique_names.append(unique_name)
    return unique_names


def is_numeric(value: object) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and bool(_NUMERIC_PATTERN.fullmatch(value)))


def format_names(names: Sequence[str], max_count: int = 20) -> str:
    """Format `names` for a message, as in `"a", "b" and 3 more`."""
    quoted = [f'"{name[:40]}…"' if len(name) > 40 else f'"{name}"' for name in names[:max_count]]
    if len(names) > max_count:
        quoted.append(f"{len(names) - max_count:,} more")
    return " and ".join(filter(None, [", ".join(quoted[:-1]), *quoted[-1:]])) or "none"


def _normalize_name(name: str) -> str:
    """Case-fold `name`, and remove punctuation, whitespace and the suffix that `deduplicate_names` appends."""
    return re.sub(r" \(\d+\)$|[\W_]", "", name.casefold())


def _detect_text_column(names: Sequence[str], sample_column: ColumnSampler, input_name: str) -> str:
    for known_names in _TEXT_NAMES, _FALLBACK_TEXT_NAMES:
        # A column named "Review" may contain ratings. One named "text" qualifies regardless of its first values.
        candidates = [
            name
            for name in names
            if _normalize_name(name) in known_names and (name == "text" or _is_mostly_text(sample_column(name)))
        ]
        if text := _get_single_candidate(candidates, "review", Option("text_column"), input_name):
            return text
    problem = f"{input_name} has no column of text with a recognized name. Its columns are {format_names(names)}."
    alternative = (", or pass ", Option("format"), " txt for one review per line") if len(names) == 1 else ()
    raise InputError(Message(f"{problem}\nChoose one with ", Option("text_column"), *alternative, "."))


def _is_mostly_text(values: Sequence[object]) -> bool:
    non_empty = [value for value in values if value is not None and value != "" and value == value]  # NaN != NaN
    text_count = sum(isinstance(value, str | bytes) and not is_numeric(value) for value in non_empty)
    return text_count * 2 >= len(non_empty)


def _get_single_candidate(
    candidates: Sequence[str], field_description: str, option: Option, input_name: str
) -> str | None:
    """Return the only candidate, or None if there is none. With several, raise an error that suggests `option`."""
    if len(candidates) > 1:
        count = "two" if len(candidates) == 2 else len(candidates)
        problem = (
            f"{input_name} has {count} columns that could hold the {field_description}: {format_names(candidates)}."
        )
        raise InputError(Message(f"{problem}\nChoose one with ", option, "."))
    return candidates[0] if candidates else None
