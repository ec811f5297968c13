"""What can be told of the container files by reading. `check_compose.py` runs their commands."""

import re
import shlex
import tomllib

import pytest
import typer.main

from flows.cli import app
from infra.runtime import code
from tests.serving.compose_file import FOLDER, read_compose

REQUIRED = {
    "TESSERA_PASSWORD": "first secret",
    "POSTGRES_PASSWORD": "second secret",
    "TESSERA_DATA": "/images",
    "TESSERA_MODEL": "birds",
}
SERVICES = read_compose(REQUIRED)["services"]
DOCKERFILE = (FOLDER / "Dockerfile").read_text()
PROJECT = tomllib.loads((FOLDER.parents[1] / "pyproject.toml").read_text())


@pytest.mark.parametrize("name", REQUIRED)
def test_compose_refuses_to_start_without(name):
    text = (FOLDER / "compose.yaml").read_text()
    assert f"${{{name}:?" in text and f"${{{name}:-" not in text


def test_every_secret_is_the_users_own():
    for name, service in SERVICES.items():
        environment = service["environment"]
        secrets = [v for k, v in environment.items() if re.search("PASSWORD|AUTH", k)]
        assert secrets and all(each.endswith(" secret") for each in secrets), name
        assert name == "postgres" or environment["TESSERA_PASSWORD"] == "first secret"


def test_only_the_pages_and_the_server_are_published_and_only_on_loopback():
    ports = {name: each["ports"] for name, each in SERVICES.items() if "ports" in each}
    assert ports.keys() == {"prefect", "mlflow", "server"}
    for name, (published,) in ports.items():
        host, _, inner = published.split(":")
        assert host == "127.0.0.1" and SERVICES[name]["command"].endswith(inner)


def test_what_keeps_running_has_a_health_check_on_its_own_port_and_a_volume():
    for name, service in SERVICES.items():
        assert service["volumes"][0].startswith(("home:", "postgres:"))
        if name not in ("deploy", "postgres"):
            port = service["command"].split()[-1]
            assert f"//127.0.0.1:{port}/" in service["healthcheck"]["test"][-1]
        for other, how in service.get("depends_on", {}).items():
            assert ("healthcheck" in SERVICES[other]) == (how["condition"] == "service_healthy")


@pytest.mark.parametrize("name", ["deploy", "server"])
def test_tessera_takes_the_commands_as_they_are_written(name):
    program, command, *arguments = shlex.split(SERVICES[name]["command"])
    context = typer.main.get_command(app).commands[command].make_context(command, arguments)
    assert program == "tessera"
    if name == "server":
        assert (context.params["model"], context.params["wait"]) == ("models:/birds@champion", True)


def test_versions_are_pinned_and_nothing_runs_as_root():
    assert re.fullmatch(r"postgres:\d+\.\d+-\w+", SERVICES["postgres"]["image"])
    assert re.search(r"^FROM python:3\.\d+\.\d+-", DOCKERFILE, re.MULTILINE)
    for install in re.findall(r"pip install.*", DOCKERFILE):
        assert "-c constraints.txt" in install or "--no-deps" in install
    assert re.findall(r"^USER (.*)", DOCKERFILE, re.MULTILINE) == ["1000:1000"]
    assert [each["user"] for each in SERVICES.values() if "user" in each] == ["postgres"]


def test_the_image_gets_the_whole_package():
    lines = (FOLDER / "Dockerfile.dockerignore").read_text().splitlines()[1:]
    packages = PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    assert lines[0] == "*" and {f"!{each}" for each in packages} <= set(lines)
    extras = re.search(r"ARG EXTRAS=(.*)", DOCKERFILE)[1].split(",")
    assert "postgres" in extras
    assert set(extras) <= PROJECT["project"]["optional-dependencies"].keys()


def test_the_folder_with_the_passwords_is_in_no_image_package_or_job():
    folder = "infra/containers"
    lines = (FOLDER / "Dockerfile.dockerignore").read_text().splitlines()
    assert lines.index(folder) > lines.index("!infra")
    assert folder in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["exclude"]
    # A source distribution leaves out only what the topmost .gitignore names.
    assert ".env" in (FOLDER.parents[1] / ".gitignore").read_text().splitlines()
    assert not [path for path in code.files() if path.startswith(folder)]
