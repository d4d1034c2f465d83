"""Decide whether a Hugging Face model accepts only English, or any language."""

from typing import Any, Literal

from scoreline.scoring.model_directory import DEFAULT_MODEL_DIRECTORY
from scoreline.scoring.vocabulary import Vocabulary
from scoreline_schema.manifest import SubwordTokenizer
from scoreline_schema.string_array import StringArray
from scoreline_training.data.vocabulary_builder import load_common_words

Language = Literal["auto", "english", "any"]

COMMON_ENGLISH_WORDS = "the and was with this that have very would because their which should through really something"
# A tokenizer covers a language if it splits that language's most frequent words into at most this many tokens each.
# An unknown token counts as three.
_MAX_TOKENS_PER_WORD = 1.2
# If the English check rejects a larger fraction of a model's sample texts, the model accepts any language.
_MAX_REJECTED_FRACTION = 0.03


def covers_only_english(tokenizer: Any) -> bool:
    """Return whether `tokenizer` covers English and none of the other languages that have a word list."""

    def covers_words(words: str) -> bool:
        ids = tokenizer(words, add_special_tokens=False)["input_ids"]
        return (len(ids) + 2 * int(ids.count(tokenizer.unk_token_id))) / len(words.split()) <= _MAX_TOKENS_PER_WORD

    return covers_words(COMMON_ENGLISH_WORDS) and not any(map(covers_words, load_common_words().values()))


def accepts_as_english(settings: SubwordTokenizer, texts: StringArray) -> bool:
    """Return whether the English check accepts nearly all of `texts`."""
    vocabulary = load_english_vocabulary(settings)
    return len(vocabulary.find_rejections(vocabulary.encode_texts(texts))) <= _MAX_REJECTED_FRACTION * len(texts)


def load_english_vocabulary(settings: SubwordTokenizer) -> Vocabulary:
    """Return the default model's vocabulary, which rejects text in other languages."""
    return Vocabulary.from_file(DEFAULT_MODEL_DIRECTORY / settings.file)
