import pytest

from tests.support import hub_model


@pytest.fixture(scope="session")
def gpt2_folder():
    """GPT-2's tokenizer, which this also puts in the cache where the product looks first."""
    return hub_model("openai-community/gpt2", ("tokenizer.json",))
