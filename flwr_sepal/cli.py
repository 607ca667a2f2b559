"""The `sepal` command.

Exit status: 0 done, 1 a failure, 2 wrong input, 3 `scan` found a backdoor, 130 interrupted.
"""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from flwr_sepal.errors import RunError, SetupError
from flwr_sepal.lab import scan_commands as commands
from flwr_sepal.lab.app import OFF_SWITCHES

app = typer.Typer(
    help="Defend federations against backdoors, and scan and purify finished models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def run(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[EXPERIMENT.yaml] [KEY=VALUE]...", help="Pairs override the file."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The run folder; a new one in runs/.")] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue the folder's run from its last whole round.")
    ] = False,
) -> None:
    """Run one federation on Flower and write its run folder."""
    from flwr_sepal.lab.config_files import merge, read_experiment
    from flwr_sepal.lab.launch import launch
    from flwr_sepal.lab.preflight import check
    from flwr_sepal.lab.stored_settings import refuse_changes
    from flwr_sepal.store.folder import RunFolder

    values = read_experiment(arguments or [])
    resume = resume or str(values.get("resume")).lower() == "true"
    folder = RunFolder.claim(str(out or values.get("out") or ""), resume)
    if folder.config_path.exists():
        values = merge(folder.config(), values)
    values["resume"] = resume
    settings = check(values | {"out": str(folder.path)}).fitted()
    refuse_changes(folder, settings.portable())
    typer.echo(
        f"{settings.defense} against {settings.attack}: {settings.nodes} clients, "
        f"{settings.malicious} malicious, {settings.sampled} a round. Starting Flower."
    )
    summary = launch(settings, show=typer.echo)
    typer.echo(
        f"MA {summary['main_accuracy']:.1f}, ASR {summary['attack_success_rate']:.1f} "
        f"(mean of the last rounds). The run and its report are in {folder.path}"
    )


@app.command()
def sweep(
    source: Annotated[
        str, typer.Argument(metavar="FILE.yaml|NAME", help="A file or shipped sweep.")
    ],
    pairs: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Change a setting, an axis or the seeds."),
    ] = None,
    out: Annotated[Path, typer.Option(help="Where runs and tables go.")] = Path("runs/sweeps"),
    jobs: Annotated[int, typer.Option(min=1, help="Runs at a time.")] = 1,
    check: Annotated[bool, typer.Option("--check", help="Validate, and run nothing.")] = False,
    in_process: Annotated[
        bool, typer.Option("--in-process", help="For benchmarks: the same results without Ray.")
    ] = False,
) -> None:
    """Run a grid of settings and seeds, and write tables and a heat map."""
    from flwr_sepal.lab.config_files import parse_pairs
    from flwr_sepal.lab.launch import count_gpus
    from flwr_sepal.lab.sweeps.plan import Sweep
    from flwr_sepal.lab.sweeps.runner import Plan
    from flwr_sepal.report.pages import write_sweep

    plan = Plan.of(Sweep.load(source, parse_pairs(pairs or [])))
    if check:
        typer.echo(f"{plan.sweep.name} is valid: {len(plan.cells)} cells")
        return
    if plan.sweep.needs_gpu and not count_gpus():
        typer.echo("This sweep is meant for a GPU, and there is none. Expect days on a CPU.")
    plan.run(out, typer.echo, jobs=jobs, in_process=in_process)
    results = plan.results(out)
    paths = results.write(out)
    write_sweep(results, page := paths[0].with_suffix(".html"))
    typer.echo(f"\n{results.markdown()}\nWrote {paths[0]}, {paths[1]} and {page}")
    if results.missing:
        raise RunError(f"{results.missing} cells did not finish; the same command retries them")


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")],
    out: Annotated[Path | None, typer.Option(help="Write this one page, and no other.")] = None,
) -> None:
    """Rebuild each run's report.html. Several runs are also compared, in comparison.html."""
    from flwr_sepal.report.pages import write_reports

    for page in write_reports(runs, out):
        typer.echo(f"Wrote {page}")


app.command()(commands.scan)
app.command()(commands.purify)


def main() -> None:
    os.environ.update(OFF_SWITCHES)  # Flower reads them when it is imported
    for name in ("SIGINT", "SIGTERM", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), _interrupt)
    try:
        app()
    except (SetupError, RunError, OSError) as error:
        typer.echo(f"sepal: {error}", err=True)
        sys.exit(2 if isinstance(error, SetupError) else 1)


def _interrupt(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
    raise KeyboardInterrupt
