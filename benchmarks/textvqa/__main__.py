"""The command: python -m benchmarks.textvqa MODEL DATASET [OPTIONS] [-- ARGUMENTS FOR VLLM SERVE]"""

import json
import shutil
import signal
import sys
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer
from huggingface_hub import snapshot_download
from typer import Argument, Option

from benchmarks.textvqa import dataset
from benchmarks.textvqa.aisbench import PROMPT, AISBench
from benchmarks.textvqa.report import Gate, Outcome, Report
from benchmarks.textvqa.servers import Launcher, Side, running
from vllm_ascend_vit.cli.options import JsonOption, progress

GATE_FAILED, NOT_MEASURED = 1, 2
SIDES: tuple[Side, ...] = ("stock", "ours")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@app.command()
def textvqa(
    model: Annotated[str, Argument(metavar="MODEL", help="A folder or a hub name.")],
    folder: Annotated[Path, Argument(metavar="DATASET", help="TextVQA, in its authors' layout or in AISBench's.")],
    serve_arguments: Annotated[
        list[str] | None, Argument(metavar="-- SERVE_ARGUMENTS", help="Passed to both `vllm serve` commands.")
    ] = None,
    images: Annotated[Path | None, Option(help="The pictures, if they are not in DATASET.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Ask only the first questions.")] = None,
    timed: Annotated[int, Option(min=0, help="Questions in the performance run; 0 skips it.")] = 500,
    concurrency: Annotated[int, Option(min=1, help="Requests in flight.")] = AISBench.concurrency,
    max_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = AISBench.max_tokens,
    prompt: Annotated[str, Option(help="The text that follows the picture.")] = PROMPT,
    python: Annotated[str, Option(help="The interpreter that has vLLM and the plugin.")] = sys.executable,
    share_frames: Annotated[bool, Option("--share-frames", help="Share every frame, and check that it was.")] = False,
    stock_url: Annotated[str | None, Option(help="A running stock server. No server is started then.")] = None,
    ours_url: Annotated[str | None, Option(help="A running server with the plugin on. Likewise.")] = None,
    min_score: Annotated[float | None, Option(min=0, max=100, help="Fail if ours scores less.")] = None,
    max_gap: Annotated[float | None, Option(min=0, help="Fail if the scores are more points apart.")] = None,
    timeout: Annotated[float, Option(min=1, help="Seconds to wait for a server or an answer.")] = AISBench.patience,
    out: Annotated[Path, Option(help="Each run gets a folder here, for its logs and report.")] = Path(
        "outputs/textvqa"
    ),
    as_json: JsonOption = False,
) -> None:
    """Score and time stock vLLM, then vLLM with the plugin, on TextVQA through AISBench."""
    urls = {side: url for side, url in zip(SIDES, (stock_url, ours_url), strict=True) if url}
    sides = list(urls or SIDES)
    if urls and (serve_arguments or share_frames):
        raise ValueError("--share-frames and arguments for `vllm serve` cannot apply to a server that is running")
    if (min_score is not None and "ours" not in sides) or (max_gap is not None and len(sides) < 2):
        raise ValueError("with running servers, --min-score needs --ours-url, and --max-gap needs both URLs")
    if not (interpreter := shutil.which(python)):
        raise FileNotFoundError(f"--python {python} is not a program")

    items = dataset.load(folder, images, limit)
    bench = AISBench(prompt, concurrency, max_tokens, timeout)
    endpoints = {side: running(url) for side, url in urls.items()}
    tokenizer = _tokenizer_folder(model) if timed else None
    launcher = Launcher(model, str(Path(interpreter).absolute()), serve_arguments or [], share_frames, timeout)
    out = out.resolve() / f"{datetime.now():%Y%m%d-%H%M%S-%f}"
    progress.print(f"{len(items)} questions; logs are in {out}", soft_wrap=True)

    outcomes = {}
    for side in sides:
        (out / side).mkdir(parents=True)
        progress.print(f"{side}: {urls.get(side, 'starting vllm serve')}")
        with nullcontext(endpoints[side]) if urls else launcher.started(side, out / side / "server.log") as server:
            # In this order, so that the server is warm when it is timed.
            accuracy = bench.accuracy(server, items, out / side / "accuracy")
            speed = bench.speed(server, items[:timed], out / side / "speed", tokenizer) if tokenizer else None
        outcomes[side] = Outcome(accuracy, speed, server.evidence)

    report = Report(items, outcomes, Gate(min_score, max_gap))
    text = json.dumps(report.as_json(), indent=2)
    (out / "report.json").write_text(text + "\n")
    if as_json:
        print(text)
    else:
        report.print()
    if report.failures:
        raise typer.Exit(GATE_FAILED)


def _tokenizer_folder(model: str) -> Path:
    """AISBench's performance mode reads a tokenizer, and only from a folder."""
    if Path(model).is_dir():
        return Path(model).resolve()
    if model.startswith(("/", ".")):
        raise FileNotFoundError(f"{model} is not a folder")
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.jinja"]))


def main() -> None:
    # Unwind on these as on Ctrl-C, so that the server and AISBench are stopped.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="python -m benchmarks.textvqa")
    except (ValueError, OSError, RuntimeError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(NOT_MEASURED)


if __name__ == "__main__":
    main()
