"""vllm-ascend-vit encode"""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from rich.filesize import decimal
from rich.progress import MofNCompleteColumn, Progress
from typer import Argument, Option

from vllm_ascend_vit.cli import options
from vllm_ascend_vit.cli.options import Dtype, results
from vllm_ascend_vit.encoding.inputs import find_inputs
from vllm_ascend_vit.settings import settings

if TYPE_CHECKING:
    from vllm_ascend_vit.tools.ranks import Rank

_SKIPPED_SHOWN = 3


def encode(
    files: Annotated[list[str], Argument(metavar="FILE...", help="Images, videos, and folders of them.")],
    model: Annotated[str, Option("--model", help="A checkpoint's folder or hub name.")],
    out: Annotated[Path, Option("--out", help="The safetensors file to write.")],
    ranks: options.RanksOption = 1,
    device: options.DeviceOption = None,
    dtype: options.DtypeOption = Dtype.bfloat16,
    json: options.JsonOption = False,
) -> None:
    """Write the embeddings of images and videos to a safetensors file, one tensor each. Also runs under torchrun."""
    from vllm_ascend_vit.encoding.file import header_room, replacing, require_replaceable
    from vllm_ascend_vit.tools.ranks import RankPool, Torchrun

    bar = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=options.progress, transient=True)
    task = bar.add_task("Encoding", total=None)
    tokens: list[int] = []

    def on_written(count: int) -> None:
        tokens.append(count)
        bar.advance(task)

    with ExitStack() as stack:
        # Join before anything can fail: the other machines notice a rank that leaves, but not one that never came.
        joined = stack.enter_context(Torchrun(device, on_written)) if Torchrun.launched() else None
        if joined and ranks not in (1, joined.count):
            raise ValueError(f"--ranks {ranks} does not match the {joined.count} that torchrun started; leave it out")
        settings()
        inputs = find_inputs(files)
        header_room(inputs.files, model)
        writes = joined is None or joined.rank.index == 0
        draft = None
        if writes:
            require_replaceable(out)
            draft = stack.enter_context(replacing(out))
        if writes and options.progress.is_terminal:
            stack.enter_context(bar).update(task, total=len(inputs.files))
        group = joined or stack.enter_context(RankPool(ranks, device, on_written))
        group.run(_on_rank, inputs.files, model, dtype.torch, draft)

    if writes:
        summary = {"out": str(out), "files": len(tokens), "tokens": sum(tokens), "bytes": out.stat().st_size}
        _show(summary | {"ranks": group.count, "dtype": dtype.value, "skipped": inputs.skipped}, json)


def _on_rank(rank: "Rank", *job: Any) -> None:
    from vllm_ascend_vit.encoding.job import encode_files  # imports transformers, which only the ranks need

    encode_files(rank, *job)


def _show(summary: dict[str, Any], json: bool) -> None:
    if json:
        options.print_json(summary)
        return
    if skipped := summary["skipped"]:
        names = ", ".join(map(repr, skipped[:_SKIPPED_SHOWN])) + ", ..." * (len(skipped) > _SKIPPED_SHOWN)
        options.progress.print(f"Skipped {len(skipped):,} not named as an image or a video: {names}", soft_wrap=True)
    files = f"{summary['files']:,} file{'s' * (summary['files'] > 1)}"
    size = decimal(summary["bytes"])
    results.print(f"Wrote {summary['out']}: {files}, {summary['tokens']:,} tokens, {size}", soft_wrap=True)
