"""Timing the standard workloads on this machine."""

import time
from functools import partial
from statistics import median

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from stoker.library.model import Model
from stoker.workloads import Timing, Workload


def report(model: Model, vocab_size: int, workloads: list[Workload], repeats: int) -> None:
    """Figures go to standard output, and progress to standard error."""
    generate, console = partial(_generate, model), Console(stderr=True)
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


def _generate(model: Model, prompts: list[list[int]], count: int) -> Timing:
    started = time.perf_counter()
    frames = model.complete(prompts, max_tokens=count, temperature=0, ignore_eos=True).frames()
    times = [time.perf_counter() - started for frame in frames if frame.usage.completion_tokens]
    return Timing(times[0], times[-1])
