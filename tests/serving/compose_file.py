"""Reading the Compose file as Compose does."""

import re
from pathlib import Path

import yaml

FOLDER = Path(__file__).parents[2] / "infra" / "containers"
_VARIABLE = re.compile(r"\$\{(\w+)(?::([-?])([^}]*))?\}")


def read_compose(variables):
    """Return its content with the variables put in. One that is required raises `KeyError`."""

    def value_of(match):
        name, operator, default = match.groups()
        return variables.get(name, default) if operator == "-" else variables[name]

    content = yaml.safe_load((FOLDER / "compose.yaml").read_text())
    return map_text(content, lambda text: _VARIABLE.sub(value_of, text))


def map_text(tree, change):
    if isinstance(tree, dict):
        return {key: map_text(value, change) for key, value in tree.items()}
    if isinstance(tree, list):
        return [map_text(each, change) for each in tree]
    return change(tree) if isinstance(tree, str) else tree
