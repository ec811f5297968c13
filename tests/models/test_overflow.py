"""Where a prompt is cut, against a plain look at the tokens that are left over."""

import pytest

from tests.models.test_bundle import TOKENIZER, bundle_of, transformer

FULL = "a red circle " * 4  # The limit is 12 tokens, and each of these words is one.


@pytest.fixture(scope="module")
def bundle():
    return bundle_of(transformer())


@pytest.mark.parametrize("prompt", ["", "a red circle", FULL, FULL + " \n "])
def test_a_prompt_within_the_limit_loses_nothing(bundle, prompt):
    assert bundle.overflow(prompt) == ""


@pytest.mark.parametrize("prompt", [FULL + "a blue square", "a red circle xyzxyzxyzxyz", "x" * 999])
def test_what_is_ignored_is_the_tokens_beyond_the_limit(bundle, prompt):
    (text,) = TOKENIZER.encode([prompt], cut=False)
    assert bundle.overflow(prompt) == TOKENIZER.decode(text.ids[TOKENIZER.max_tokens :]) != ""
