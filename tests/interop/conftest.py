from tests.data.loaders.conftest import web
from tests.precompute.conftest import clip, t5

__all__ = ["clip", "t5", "web"]
