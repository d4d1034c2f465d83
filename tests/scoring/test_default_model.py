"""The reviews here were written and labelled by a language model."""

import pytest

from scoreline import Scorer
from scoreline.scoring.model_directory import DEFAULT_MODEL_DIRECTORY

POSITIVE = [
    "i loved this movie it was amazing",
    "not bad at all",
    "It never gets boring.",
    "The acting did not disappoint.",
    "Boils quickly and looks lovely on the counter.",
    "No problems so far, would buy again",
    "Friendly staff and the pasta was delicious",
    "👍",
    "gr8",
    "❤️❤️❤️",
    "Excellent",
    ":)",
]
NEGATIVE = [
    "this movie was not good at all",
    "I didn’t enjoy it.",
    "It isn't funny, and it isn't clever.",
    "I would not recommend this to anyone",
    "Broke after a week, I want a refund",
    "Laggy and overpriced.",
    "The charger stopped working on day three and support never replied.",
    "Room was dirty, staff were rude",
    "👎",
    "😡😡",
    "Rubbish",
]
ENGLISH = [
    "Gr8 prodcut, wrks fien",
    "realy dissapointed with teh qualaty",
    "Anker USB-C PD 65W GaN charger, works w/ my XPS 13",
    "The crème brûlée and the coq au vin were superb",
    "La La Land is a joy",
    "Die Hard",
    "ok",
    "10/10",
    "luv it thx",
    "meh",
]
OTHER_LANGUAGES = [
    "Très bon produit, je le conseille.",
    "La bouilloire fuit depuis le premier jour.",
    "Ce film est un chef-d'œuvre.",
    "Werkt prima en was snel in huis.",
    "De batterij is na een uur al leeg.",
    "Dit is de slechtste film die ik ooit zag.",
    "La batería dura muy poco.",
    "Me encantó el hotel, volveremos.",
    "No funciona, quiero un reembolso.",
    "Der Akku hält leider nur eine Stunde.",
    "Super Film, kann ich nur empfehlen!",
    "Отличный чайник, всем советую.",
    "Купил iPhone 13, очень доволен 👍",
    "质量很好，物流也很快。",
    "这个 iPhone 13 很好用",
    "とても良い商品でした。",
    "Ottimo prodotto, lo consiglio.",
]


@pytest.mark.parametrize(("texts", "label"), [(POSITIVE, "positive"), (NEGATIVE, "negative")])
def test_short_reviews_and_negations_get_the_expected_label(scorer, texts, label):
    assert dict(zip(texts, scorer.score(texts).labels, strict=True)) == dict.fromkeys(texts, label)


def test_long_reviews_are_not_truncated(scorer):
    plot = "The story follows a man who moves to a town by the sea and meets his brother there. " * 200
    conclusions = ["A wonderful, moving film that I loved. Highly recommended.", "A dull, awful mess. A waste of time."]
    result = scorer.score([plot + conclusion for conclusion in conclusions])
    assert result.labels == ["positive", "negative"]
    assert not result.truncated.any()


def test_english_with_typos_brands_and_loanwords_is_scored(scorer):
    assert [ENGLISH[row] for row in scorer.score(ENGLISH).reasons] == []


def test_other_languages_and_gibberish_are_unreadable(scorer):
    texts = [*OTHER_LANGUAGES, "xqzzyv plmokn", "?!...", "a" * 128]
    reasons = scorer.score(texts).reasons
    assert [text for row, text in enumerate(texts) if reasons.get(row) != "unreadable"] == []


def test_blank_and_markup_only_texts_are_rejected_as_empty(scorer):
    texts = ["", " \t\n", "<br /><p></p>", "&nbsp;", "\0", "\u200b"]
    assert scorer.score(texts).reasons == dict.fromkeys(range(len(texts)), "empty")


def test_default_model_is_at_most_eight_megabytes(scorer: Scorer):
    assert sum(file.stat().st_size for file in DEFAULT_MODEL_DIRECTORY.iterdir()) <= 8_000_000
    assert (scorer.directory.manifest.name, scorer.labels) == ("default", ["negative", "positive"])
