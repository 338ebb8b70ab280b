import logging
import time
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import asdict, replace

from stoker.cli.commands import prepare_process
from stoker.cli.commands.flags import ModelName, with_engine_flags
from stoker.options import EngineOptions
from stoker.workloads import WORKLOADS, Timing, Workload

if TYPE_CHECKING:
    from stoker.library.model import Model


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
    from stoker.cli.commands.loading import load
    from stoker.models.hub.locate import locate
    from stoker.models.reader import open_checkpoint

    if unknown := set(workload or ()) - set(WORKLOADS):
        raise typer.BadParameter(f"{min(unknown)!r} is not one of {', '.join(WORKLOADS)}", param_hint="--workload")
    prepare_process(logging.INFO)
    # Replies to random tokens soon repeat themselves, which would inflate the gain from speculation.
    speculate = "off" if options.speculate == "auto" else options.speculate
    # KV blocks from an earlier run would inflate the prefill speed.
    options = replace(options, speculate=speculate, disk_cache=options.disk_cache or 0)
    with load(model, **asdict(options)) as loaded:
        vocab_size = open_checkpoint(locate(model).path).vocab_size
        _report(loaded, vocab_size, [WORKLOADS[name] for name in workload or WORKLOADS], repeats)


def _report(model: "Model", vocab_size: int, workloads: list[Workload], repeats: int) -> None:
    from statistics import median

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    def generate(prompts: list[list[int]], count: int) -> Timing:
        started = time.perf_counter()
        frames = model.complete(prompts, max_tokens=count, temperature=0, ignore_eos=True).frames()
        times = [time.perf_counter() - started for frame in frames if frame.usage.completion_tokens]
        return Timing(times[0], times[-1])

    console = Console(stderr=True)
    generate([[vocab_size // 2]], 1)  # brings the weights into memory
    for workload in workloads:
        if (needed := workload.prompt_tokens + workload.output_tokens) > model.context:
            print(f"{workload.name:8} skipped: it needs a context of {needed} tokens")
            continue
        if console.is_terminal:
            columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
            with Progress(*columns, console=console, transient=True, refresh_per_second=1) as progress:
                rounds = progress.track(range(repeats), description=workload.name)
                rates = [workload.measure(generate, vocab_size, repeat) for repeat in rounds]
        else:
            console.print(f"Measuring {workload.name}")
            rates = [workload.measure(generate, vocab_size, repeat) for repeat in range(repeats)]
        shape = f"{workload.requests} x ({workload.prompt_tokens} in, {workload.output_tokens} out)"
        print(f"{workload.name:8} {median(rates):8.1f} tokens/s   {shape}", flush=True)
