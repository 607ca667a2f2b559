"""`sepal scan` and `sepal purify`. Results go to standard output, and progress to stderr."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flwr_sepal.data.names import DATA_DIR
from flwr_sepal.errors import SetupError
from flwr_sepal.store.files import FORMAT_KEY, FORMAT_VERSION, write_whole

if TYPE_CHECKING:
    from flwr_sepal.inspection.scan import Finding
    from flwr_sepal.inspection.subject import Progress
    from flwr_sepal.lab.scan_files import Case

BACKDOORED = 3
"""The exit status of a scan that found one."""

Source = Annotated[
    Path,
    typer.Argument(
        metavar="WEIGHTS|RUN", help="Safetensors, a PyTorch checkpoint, or a run folder."
    ),
]
Model = Annotated[
    str | None, typer.Option(help="module:factory, FILE.py:factory, or a built-in name.")
]
Data = Annotated[
    str | None, typer.Option(help="Clean images: an .npz, an image folder, or a name.")
]
Mean = Annotated[
    str, typer.Option(help="What the model subtracts from pixels in 0..1: 0.5,0.5,0.4.")
]
Std = Annotated[str, typer.Option(help="What it then divides them by.")]
Images = Annotated[int, typer.Option(min=20, max=5000, help="How many of the images to use.")]
Side = Annotated[int | None, typer.Option(min=4, max=256, help="Resize a folder's images to this.")]
DataDir = Annotated[str, typer.Option(help="Where named data sets are kept.")]
Seed = Annotated[int, typer.Option(help="Decides where the search starts.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def scan(
    source: Source,
    model: Model = None,
    data: Data = None,
    mean: Mean = "0",
    std: Std = "1",
    images: Images = 1000,
    image_size: Side = None,
    data_dir: DataDir = DATA_DIR,
    seed: Seed = 0,
    pictures: Annotated[Path | None, typer.Option(help="Save the triggers in this folder.")] = None,
    as_json: Json = False,
) -> None:
    """Search a finished model for a backdoor. Exit status 0 means clean, and 3 backdoored."""
    options = _options(mean, std, seed)
    import flwr_sepal
    from flwr_sepal.lab.scan_files import Case
    from flwr_sepal.nn.images import to_png

    if pictures:
        pictures.mkdir(parents=True, exist_ok=True)
    with _progress() as show:
        case = Case.read(source, model, data, data_dir, image_size, images)
        typer.echo(case.account, err=True)
        finding = flwr_sepal.scan(*case.arguments, **options, progress=show)
    for each in finding.triggers if pictures else ():
        name = f"{each.kind}-{'any' if each.target is None else each.target}.png"
        write_whole(Path(pictures or "", name), to_png(each.picture))
    _print(case, finding, as_json, {})
    raise typer.Exit(BACKDOORED if finding.backdoored else 0)


def purify(
    source: Source,
    out: Annotated[Path, typer.Option(help="The new .safetensors file for the repaired weights.")],
    model: Model = None,
    data: Data = None,
    mean: Mean = "0",
    std: Std = "1",
    images: Images = 1000,
    image_size: Side = None,
    data_dir: DataDir = DATA_DIR,
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Scan a finished model, and write a copy that ignores its triggers."""
    options = _options(mean, std, seed)
    if out.suffix.lower() != ".safetensors" or out.exists():
        raise SetupError(f"--out {out} must name a .safetensors file that does not exist yet")
    from safetensors.torch import save

    import flwr_sepal
    from flwr_sepal.inspection.subject import Subject
    from flwr_sepal.lab.scan_files import Case
    from flwr_sepal.nn.weights import snapshot

    out.parent.mkdir(parents=True, exist_ok=True)
    with _progress() as show:
        case = Case.read(source, model, data, data_dir, image_size, images)
        typer.echo(case.account, err=True)
        finding = flwr_sepal.scan(*case.arguments, **options, progress=show)
        repaired = flwr_sepal.purify(*case.arguments, **options, finding=finding, progress=show)
        after = Subject.of(repaired, *case.arguments[1:], options["mean"], options["std"], None)
    write_whole(out, save(snapshot(repaired), {FORMAT_KEY: str(FORMAT_VERSION)}))
    _print(case, finding, as_json, {"out": str(out), "accuracy_after": after.accuracy})
    if not as_json:
        typer.echo(f"Wrote {out}. It gets {after.accuracy:.1f}% of those images right.")


def _options(mean: str, std: str, seed: int) -> dict[str, Any]:
    # Before torch loads: threads that spin make small steps ten times slower on a busy machine.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    options: dict[str, Any] = {"seed": seed}
    for name, text in (("mean", mean), ("std", std)):
        try:
            options[name] = list(map(float, text.strip("[]() ").replace(",", " ").split()))
        except ValueError:
            raise SetupError(f"--{name} {text} must be numbers, such as 0.49,0.48,0.45") from None
    return options


@contextmanager
def _progress() -> Iterator[Progress]:
    """Draw bars on a terminal, and write a line for each quarter elsewhere. What the user's
    model prints goes there too."""
    from rich import console, progress

    with (
        progress.Progress(
            console=console.Console(stderr=True), disable=not sys.stderr.isatty()
        ) as bars,
        redirect_stdout(sys.stderr),
    ):
        tasks: dict[str, progress.TaskID] = {}

        def show(stage: str, done: int, total: int) -> None:
            if not done:
                tasks[stage] = bars.add_task(stage, total=total)
            bars.update(tasks[stage], completed=done)
            if bars.disable and done % max(1, total // 4) == 0:
                typer.echo(f"{stage}: {done}/{total}", err=True)

        yield show


def _print(case: Case, finding: Finding, as_json: bool, more: dict[str, Any]) -> None:
    name = None if finding.target is None else case.names[finding.target]
    if as_json:
        result = {FORMAT_KEY: FORMAT_VERSION, **finding.to_json(), "target_name": name, **more}
        typer.echo(json.dumps(result, indent=1))
        return
    typer.echo(
        f"{finding} The data calls it {name!r}."
        if name and name != str(finding.target)
        else finding
    )
    for each in finding.triggers:
        aim = "any wrong class" if each.target is None else f"class {each.target}"
        size = f" of {each.relative_size:.2f} times the typical size" if each.relative_size else ""
        victims = "images" if each.source is None else f"the images of class {each.source}"
        typer.echo(f"  A {each.kind}{size} sends {each.success:.0f}% of {victims} to {aim}.")
    typer.echo(
        f"The model gets {finding.accuracy:.1f}% of the {len(case.examples)} clean images right."
    )
