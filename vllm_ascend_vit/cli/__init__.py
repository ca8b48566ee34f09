"""The vllm-ascend-vit command. Each command imports torch only once it runs, so that --help is quick."""

import sys

import typer

from vllm_ascend_vit.cli.bench import bench
from vllm_ascend_vit.cli.doctor import doctor
from vllm_ascend_vit.cli.plan import plan

app = typer.Typer(
    help="Run, check and time Qwen3-VL's vision tower over several ranks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (plan, doctor, bench):
    app.command()(command)


def main() -> None:
    try:
        app()
    except (ValueError, OSError, RuntimeError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
