"""A command's checks run beside the start of its Prefect server, where that is safe."""

from importlib.metadata import version

import pytest

from infra.errors import UserError
from infra.services.embedded import prefect_server


@pytest.mark.parametrize(
    ("last_opened_by", "num_started"), [(version("prefect"), 1), ("3.0.0", 0), ("", 0)]
)
def test_a_failed_check_leaves_no_server_and_cuts_no_migration_short(
    tmp_path, monkeypatch, capsys, last_opened_by, num_started
):
    monkeypatch.setenv("TESSERA_HOME", str(tmp_path))
    (tmp_path / "prefect").mkdir()
    (tmp_path / "prefect/prefect.db").write_text("The runs")
    (tmp_path / "prefect/created").write_text(last_opened_by)
    started = {}

    def fail():
        raise UserError("No data")

    with pytest.raises(UserError, match="No data"), prefect_server(watched=started, checks=fail):
        pass
    assert [each.poll() is not None for each in started.values()] == [True] * num_started
    assert (tmp_path / "prefect/prefect.db").read_text() == "The runs"
    assert not capsys.readouterr().err
