"""The flow that answers typed prompts, or a large file of them."""

import dataclasses
from typing import Annotated, Any

from pydantic import Field

from flows.execution.runs import flow, name_run_after
from infra import storage
from models.request import BATCH_SIZE, SETTINGS, GenerateRequest, Task, UpscaleMode
from tasks.artifacts.stored_models import find_model
from tasks.inference.batch_task import predict

Count = Annotated[int, Field(ge=1)]


# Prefect makes its form from this signature, so it spells out every setting of `GenerateRequest`.
@flow("batch", activity="batch")
def batch(
    model: str,
    prompts: str,
    out: str,
    task: Task = "generate",
    n: Count = 1,
    seed: int = 0,
    best_of: Count | None = None,
    edges: str | None = None,
    mode: UpscaleMode = "double",
    guidance: float | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    with_id: bool = False,
    batch_size: Count = BATCH_SIZE,
    part_size: Count = 128,
    negative_prompt: str | None = None,
    image: str | None = None,
    mask: str | None = None,
    strength: float | None = None,
    steps: Count | None = None,
    width: Count | None = None,
    height: Count | None = None,
    adapter_strength: float | None = None,
    extrapolate: float | None = None,
) -> dict[str, Any]:
    """Answer typed prompts or a file of them, in parallel. Finished parts are not done again.

    Args:
        model: models:/NAME@champion, models:/NAME/3, or the URL of a bundle.
        prompts: Type a prompt on each line, or give the path or URL of a file of them. For other
            tasks, a line's fields are separated by tabs.
        out: A folder or URL. Each different request gets a subfolder.
        task: What to do with each line.
        n: Images for each line.
        seed: Another seed gives other images.
        best_of: Draw this many, and keep the n that the model scores highest.
        edges: An image whose edges are to be followed.
        mode: Upscale to twice the model's size, or from half of it.
        guidance: 1 is none; more is stricter. This and the next three default to the model's.
        temperature: Below 1 is less varied.
        top_k: Draw among this many tokens.
        top_p: Draw among this much probability.
        with_id: Every line begins with an id.
        batch_size: Images that a worker takes at once.
        part_size: Lines in a part, which is what an interruption can lose.
        negative_prompt: What guidance steers away from.
        image: An image to start from.
        mask: White where that image is to be drawn anew. The rest of it is kept.
        strength: How far a flow model may depart from that image, up to 1.
        steps: A flow model's steps from noise to an image.
        width: In pixels. By default, as in the given image, or the commonest in training.
        height: In pixels, likewise.
        adapter_strength: How much of a pipeline's LoRA is applied. 0 is its base.
        extrapolate: The share of a pipeline's steps that are extrapolated, and not computed.
    """
    arguments = locals()
    settings = {name: arguments[name] for name in SETTINGS}
    for name, setting in SETTINGS.items():
        if setting.is_image:  # Workers may run in another folder, and a form may leave it empty.
            settings[name] = storage.absolute(settings[name]) if settings[name] else None
    name_run_after(model)
    request = GenerateRequest(task, **settings)
    stored = find_model(model)
    name_run_after(stored.uri)  # An alias has become a version.
    return dataclasses.asdict(predict(stored, prompts, out, request, with_id, part_size))
