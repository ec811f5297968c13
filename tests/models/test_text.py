from tokenizers import Tokenizer

from models.examples import Text
from models.text.tokenizer import TextTokenizer

CAPTIONS = ["a red circle", "a red square", "ein grüner Kreis", "赤い円"] * 3


def test_any_text_survives_the_round_trip_but_for_case_and_spacing():
    tokenizer = TextTokenizer.train(CAPTIONS, 300, 64)
    (text,) = tokenizer.encode([" A  Red\tزرافة 🦒\n"])
    assert tokenizer.decode(text.ids) == "a red زرافة 🦒"
    assert tokenizer.encode(["", "a red circle"]) == [
        Text([]),
        tokenizer.encode(["A RED circle"])[0],
    ]
    assert tokenizer.decode(tokenizer.encode(["bad \udcff"])[0].ids) == "bad ?"


def test_training_does_not_depend_on_the_order_of_captions():
    first, second = (TextTokenizer.train(each, 300, 64) for each in (CAPTIONS, CAPTIONS[::-1]))
    assert first.definition == second.definition


def test_long_text_is_cut():
    tokenizer = TextTokenizer.train(CAPTIONS, 300, 2)
    assert tokenizer.decode(tokenizer.encode(["a red circle"])[0].ids) == "a red"


def test_text_that_looks_like_a_special_token_is_plain_text():
    source = Tokenizer.from_str(TextTokenizer.train(CAPTIONS, 300, 64).definition)
    source.add_special_tokens(["<|end|>"])
    ids = TextTokenizer(source.to_str(), 64).encode(["a <|end|>"])[0].ids
    assert source.token_to_id("<|end|>") not in ids
    assert source.decode(ids).strip() == "a <|end|>"
