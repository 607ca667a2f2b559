"""The `sepal` command.

Exit status: 0 done, 1 a failure, 2 wrong input, 3 `scan` or `status` found a backdoor, 4 `status`
found a site or a stall that needs attention, 130 interrupted.
"""

import os
import signal
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import click
import typer
from typer.core import TyperCommand

from flwr_sepal.errors import RunError, SetupError
from flwr_sepal.lab import operator_commands
from flwr_sepal.lab import scan_commands as commands
from flwr_sepal.lab.app import OFF_SWITCHES
from flwr_sepal.lab.config_files import option_as_pair, parse_pairs, read_experiment

app = typer.Typer(
    help="Defend federations against backdoors, and scan and purify finished models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_Export = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Also write the tables as LaTeX, the figures as PDF and SVG."),
]


class _TakesSettings(TyperCommand):
    """Answers a setting that was typed as an option with its KEY=VALUE form."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        typed = list(args)
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            pair = option_as_pair(error.option_name, typed, error.possibilities or ())
            if pair is None:
                raise
            raise SetupError(f"settings are not options; write {pair}") from None


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(
            f"sepal {version('flwr-sepal')} (Flower {version('flwr')}, torch {version('torch')})"
        )
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command(cls=_TakesSettings)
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
    """Run one federation on Flower and write its run folder.

    Common keys, with their defaults (sepal list shows the names, docs/settings.md every key):

    \b
      dataset=fashion-mnist-sample  a name, an .npz or an image folder
      model=cnn                     a name or FILE.py:factory
      defense=sepal                 a name or FILE.py:Class
      attack=replacement            a name, none, or FILE.py:Class
      trigger=square  target=2      what the attackers plant
      clients=auto  attackers=auto  10 nodes, a quarter of them malicious
      rounds=10  seed=0

    \b
    Example:
      sepal run defense=flame attack=dba rounds=5 --out runs/first
    """
    values = read_experiment(arguments or [])  # before the imports, which take seconds
    values |= ({"out": str(out)} if out else {}) | ({"resume": True} if resume else {})

    from flwr_sepal.lab.launch import launch, require_ray
    from flwr_sepal.lab.preflight import check_run
    from flwr_sepal.lab.task import Task

    require_ray()
    settings = check_run(values)
    typer.echo(Task(settings).dataset.describe())
    typer.echo(
        f"{settings.defense} against {settings.attack}: {settings.nodes} clients, "
        f"{settings.malicious} malicious, {settings.sampled} a round. Starting Flower."
    )
    summary = launch(settings, show=typer.echo)
    typer.echo(
        f"The final model has MA {summary['final_main_accuracy']:.1f} and ASR "
        f"{summary['final_attack_success_rate']:.1f}. The run and its report are in {settings.out}"
    )


@app.command(cls=_TakesSettings)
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
    export: _Export = None,
) -> None:
    """Run a grid of settings and seeds, and write tables and a heat map."""
    from flwr_sepal.lab.launch import require_ray
    from flwr_sepal.lab.sweeps.plan import Sweep
    from flwr_sepal.lab.sweeps.runner import Plan
    from flwr_sepal.nn.runtime import gpu_count
    from flwr_sepal.report.pages import write_sweep

    plan = Plan.of(Sweep.load(source, parse_pairs(pairs or [])))
    if check:
        typer.echo(f"{plan.sweep.name} is valid: {len(plan.cells)} cells")
        return
    if not in_process:
        require_ray()
    if plan.sweep.needs_gpu and not gpu_count():
        typer.echo("This sweep is meant for a GPU, and there is none. Expect days on a CPU.")
    plan.run(out, typer.echo, jobs=jobs, in_process=in_process)
    results = plan.results(out)
    paths = results.write(out)
    paths += write_sweep(results, paths[0].with_suffix(".html"), export=export)
    typer.echo("\n".join(["", results.markdown(), *(f"Wrote {path}" for path in paths)]))
    if results.missing:
        raise RunError(f"{results.missing} cells did not finish; the same command retries them")


@app.command()
def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="FOLDER...", help="Folders of runs, or of Defended.")
    ],
    out: Annotated[Path | None, typer.Option(help="Write this one page, and no other.")] = None,
    node: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Write a page for this site alone. An id works too."),
    ] = None,
    export: _Export = None,
) -> None:
    """Rebuild each run's report.html. Several runs are also compared, in comparison.html."""
    from flwr_sepal.report.pages import write_reports

    for page in write_reports(runs, out, node=node, export=export):
        typer.echo(f"Wrote {page}")


@app.command("list")
def list_names(
    kind: Annotated[
        str | None, typer.Argument(help="attacks, triggers, defenses, models or sweeps.")
    ] = None,
) -> None:
    """Show every attack, trigger, defense, model and sweep, with its paper."""
    from flwr_sepal.lab.listing import listing

    for title, lines in listing(kind).items():
        typer.secho(title, bold=True)
        width = max(len(name) for name, _, _ in lines)
        for name, summary, paper in lines:
            typer.echo(f"  {name:{width}}  {summary}{f' [{paper}]' if paper else ''}")


app.command()(commands.scan)
app.command()(commands.purify)
app.command()(operator_commands.status)
app.command()(operator_commands.ban)
app.command()(operator_commands.pardon)


def main() -> None:
    os.environ.update(OFF_SWITCHES)  # Flower reads them when it is imported
    signal.signal(signal.SIGINT, _interrupt)
    signal.signal(signal.SIGTERM, _interrupt)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, _interrupt)
    try:
        app()
    except (SetupError, RunError, OSError) as error:
        typer.echo(f"sepal: {error}", err=True)
        sys.exit(2 if isinstance(error, SetupError) else 1)


def _interrupt(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
    raise KeyboardInterrupt
