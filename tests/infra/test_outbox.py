from types import SimpleNamespace

import pytest

from infra.errors import InterruptedRunError
from infra.tracking import outbox


def test_writes_wait_out_an_outage_in_order_and_it_is_told_of_once(monkeypatch):
    server = SimpleNamespace(is_up=False, calls=0)
    written = []
    warnings = []

    def call(value=None):
        server.calls += 1
        if not server.is_up:
            raise ConnectionError("refused")
        written.append(value)
        return "run"

    box = outbox.Outbox(lambda: call("opened"), warnings.append)
    for name, value in [("curve", 1), ("image", 2), ("curve", 3)]:
        box.send(name, lambda run, value=value: call(value))
    assert server.calls == 1  # It does not hold the flow up for every write.
    with pytest.raises(InterruptedRunError, match=r"refused\nAll that was trained is stored"):
        box.require()
    server.is_up = True
    monkeypatch.setattr(outbox, "_SECONDS_BETWEEN_TRIES", 0)
    box.send("metrics", lambda run: call(4))
    assert (box.require(), written, len(warnings)) == ("run", ["opened", 3, 2, 4], 1)
