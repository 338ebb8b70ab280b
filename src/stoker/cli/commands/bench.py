"""`stoker bench`."""

import logging
from typing import Annotated

import typer
from msgspec.structs import asdict, replace

from stoker.cli.flags import ModelName, with_engine_flags
from stoker.cli.process import prepare_process
from stoker.options import EngineOptions
from stoker.workloads import WORKLOADS


@with_engine_flags
def bench(
    model: ModelName,
    *,
    workload: Annotated[
        list[str] | None, typer.Option(metavar="|".join(WORKLOADS), help="May be repeated. Default: all.")
    ] = None,
    repeats: Annotated[int, typer.Option(metavar="N", min=1, help="Runs to take the median of.")] = 3,
    options: EngineOptions,
) -> None:
    """Measure a model's speed on this machine."""
    from stoker.cli.speeds import report
    from stoker.library.model import load
    from stoker.models.hub.locate import locate
    from stoker.models.reader import open_checkpoint

    if unknown := set(workload or ()) - set(WORKLOADS):
        raise typer.BadParameter(f"{min(unknown)!r} is not one of {', '.join(WORKLOADS)}", param_hint="--workload")
    prepare_process(logging.INFO)
    # Replies to random tokens soon repeat themselves, which would flatter drafts.
    speculate = "off" if options.speculate == "auto" else options.speculate
    # An earlier run's pages would flatter the prefill.
    options = replace(options, speculate=speculate, disk_cache=options.disk_cache or 0)
    with load(model, **asdict(options)) as loaded:
        vocab_size = open_checkpoint(locate(model).path).vocab_size
        report(loaded, vocab_size, [WORKLOADS[name] for name in workload or WORKLOADS], repeats)
