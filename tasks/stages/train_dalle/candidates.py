"""The checkpoints that a training kept, each as a model of its own."""

from dataclasses import replace

from infra import storage
from infra.storage.manifest import Manifest, digest
from tasks.artifacts.bundles import kept_prefix
from tasks.artifacts.kinds import output_uri, root_of, source


def candidates_of(model: Manifest) -> dict[int, Manifest]:
    """Return the checkpoints of the training that made a model, by their steps, the last last.

    Each is stored as a training's output is, so that evaluation, lineage and the registry treat it
    as one. It names the files of the whole training, which therefore stays as long as it does.
    """
    trained = source(model, "training") or model
    root = str(root_of(trained.uri))
    found = {}
    for step in trained.details.get("kept_steps", ()):
        prefix = kept_prefix(step)
        files = {n: file for n, file in trained.files.items() if "/" not in n}
        files |= {
            name.removeprefix(prefix): file
            for name, file in trained.files.items()
            if name.startswith(prefix)
        }
        key = digest([trained.key, step])
        sources = trained.details["sources"] | {"training": storage.relative(trained.uri, root)}
        sizes = {name: value for name, value in trained.metrics.items() if "parameters" in name}
        found[step] = replace(
            trained,
            uri=output_uri(root, "dalle", key),
            key=key,
            files=files,
            metrics=sizes | {"steps": step},
            details=trained.details | {"sources": sources},
        ).commit()
    return found | {int(trained.metrics["steps"]): trained}
