"""The command that says what a run would do."""

import dataclasses
import json
import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flows.cli.common import JsonFlag, SetOption, print_json
from flows.cli.train import ConfigArgument, DataOption

if TYPE_CHECKING:
    from flows.planning.estimate import Estimate
    from flows.planning.plan import Plan

app = typer.Typer()


@app.command()
def plan(
    config: ConfigArgument,
    data: DataOption = None,
    overrides: SetOption = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also show every setting, and the TPU request.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Say whether a run fits, and estimate its hours and its cost. Starts nothing."""
    from flows.config import load_config
    from tasks.artifacts.published import is_published

    notes: list[str] = []
    run = load_config(config, data, None, overrides or [], notes)
    if (reused := run.dalle.init or run.vae.reuse) and not is_published(reused):
        notes.append("Sizes are those of these settings, and not of the model that is reused.")

    from flows.planning.estimate import Estimate
    from flows.planning.plan import Plan
    from infra.progress import console

    planned = Plan.of(run)
    estimate = Estimate.of(planned)
    result = planned.as_json() | _as_json(estimate, notes)
    per_image = planned.cache_bytes_per_image()
    result["cache_bytes"] = estimate.num_images and estimate.num_images * per_image
    result["cache_bytes_per_image"] = per_image
    if not as_json:
        print(
            _fit(planned), _time_and_cost(estimate), _cache(planned, estimate), sep="\n", flush=True
        )
    for warning in result["warnings"]:
        console.print(warning, style="yellow")
    if as_json:
        print_json(result)
        return
    assumptions = textwrap.fill(" ".join(_assumptions(planned, estimate)), 100)
    stages = "\n".join(f"{stage:<13}{place}" for stage, place in result["stages"].items())
    rest = _settings(result) if verbose else "Add --verbose for every setting."
    print("", assumptions, "", _table(planned, estimate), "", stages, "", rest, sep="\n")


def _as_json(estimate: "Estimate", notes: list[str]) -> dict[str, Any]:
    details = dataclasses.asdict(estimate)
    warnings = notes + details.pop("warnings")
    return {
        "hours": estimate.hours,
        "cost": estimate.cost,
        "warnings": warnings,
        "estimate": details,
    }


def _fit(planned: "Plan") -> str:
    from infra.devices.accelerators import GIB

    device = planned.device
    count = planned.mesh.size
    name = "this machine's CPU" if device.name == "cpu" else device.name
    if device.is_tpu:
        name = f"a {name} ({count:,} {'chips' if count > 1 else 'chip'})"
    elif count > 1 and device.peak_flops:
        name = f"{count:,} of the {name}"
    if not device.memory_bytes:
        return f"Fits:  not known, since the memory of {device.name} is not."
    if not planned.fits:
        return f"Fits:  no. {planned.shortfall()}"
    needed = max(each.total for each in planned.models.values())
    return (
        f"Fits:  yes, on {name}, with about {needed / GIB:.1f} of {device.memory_bytes / GIB:.0f} "
        f"GiB{' on each' if count > 1 else ''}."
    )


def _cache(planned: "Plan", estimate: "Estimate") -> str:
    per_image = planned.cache_bytes_per_image()
    what = "latents and a caption's states" if planned.spec.text_encoder else "latents"
    size = f"up to {_rounded(per_image / 1e6)} MB for each image's {what}"
    if estimate.num_images:
        size += f", which is {_rounded(estimate.num_images * per_image / 1e9)} GB in all"
    return f"Cache: {size}."


def _time_and_cost(estimate: "Estimate") -> str:
    hours = estimate.hours
    cost = estimate.cost
    if hours is None:
        why = (
            "the length is in epochs. Give the number of images with --set plan.images=N"
            if estimate.mfu
            else "this device's speed is not. Try --set compute.accelerator=h100"
        )
        return f"Time:  not known, since {why}.\nCost:  not known."
    time = f"about {_rounded(hours)} hours" if hours >= 0.1 else "under 0.1 hours"
    if hours > 72:
        time += f" ({_rounded(hours / 24)} days)"
    how = f"estimated at {estimate.mfu:.0%} MFU" if estimate.mfu else "as the settings limit it"
    if cost is None:
        price = "not known. Give the dollars for a device-hour with --set plan.price=N."
    else:
        price = f"about ${_rounded(cost)}" if cost >= 1 or not cost else "under $1"
        price += f", estimated at ${estimate.price:.2f} for a device-hour."
    return f"Time:  {time} of training, {how}.\nCost:  {price}"


def _assumptions(planned: "Plan", estimate: "Estimate") -> Iterator[str]:
    run = planned.run
    if estimate.mfu:
        yield (
            "The MFU, the share of the devices' peak speed that training reaches, is assumed and "
            "not measured: set plan.mfu to what your curves show. Small models reach far less."
        )
    if estimate.price is not None and run.plan.price is None:
        is_spot = run.compute.target == "tpu" and run.compute.tpu.capacity == "spot"
        spot = ", and a spot slice costs less" if is_spot else ""
        yield f"The price is an assumed on-demand one{spot}: set plan.price to yours."
    if estimate.hours:
        yield "Sharding, encoding, evaluation, waiting and storage are not counted."
    if estimate.num_images:
        yield f"Epochs are of about {estimate.num_images:,} images."
    else:
        yield "To see epochs, give --data with images on this machine, or set plan.images."


def _table(planned: "Plan", estimate: "Estimate") -> str:
    from infra.devices.accelerators import GIB

    models = planned.models.values()
    rows = {"": list(planned.models), "parameters": [f"{each.parameters:,}" for each in models]}
    for label, style in {"steps": "{:,}".format, "epochs": _rounded, "hours": _rounded}.items():
        values = [getattr(each, label) for each in estimate.models.values()]
        if any(values):
            rows[label] = [style(each) if each else "?" for each in values]
    rows["data, fsdp, model"] = [", ".join(map(str, each.mesh.shape)) for each in models]
    rows["microbatch"] = [str(each.microbatch_size) for each in models]
    for name in ("preview", "encode"):
        sizes = [str(each.batch_sizes.get(name, "")) for each in models]
        if any(sizes):
            rows[f"{name} batch"] = sizes
    if planned.spec.family.keeps_adapters:
        rows["frozen weights"] = [each.frozen_weights for each in models]
        rows["recomputation"] = [f"{each.recomputed_share:.0%} of blocks" for each in models]
    for part in next(iter(models)).bytes:
        rows[f"{part}, GiB"] = [f"{each.bytes[part] / GIB:.2f}" for each in models]
    for name in list(models)[-1].peaks:
        peaks = [each.peaks.get(name) for each in models]
        rows[f"{name}, GiB"] = [f"{peak / GIB:.2f}" if peak else "" for peak in peaks]
    rows["per device, GiB"] = [f"{each.total / GIB:.2f}" for each in models]
    return "\n".join(
        f"{label:<18}" + "".join(f"{cell:>16}" for cell in cells) for label, cells in rows.items()
    )


def _settings(result: dict[str, Any]) -> str:
    import yaml

    text = yaml.safe_dump(result["config"], sort_keys=False, default_flow_style=None, width=100)
    if request := result["tpu_request"]:
        text += f"\nThe request for the slice:\n{json.dumps(request, indent=1)}"
    return text.rstrip()


def _rounded(value: float) -> str:
    """Write a number to two significant digits, which is all that an estimate has."""
    return f"{float(f'{value:.2g}'):,.10f}".rstrip("0").rstrip(".")
