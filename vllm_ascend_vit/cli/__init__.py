"""The vllm-ascend-vit command. Each command imports torch only once it runs, so that --help is quick."""

import signal
import sys
from io import TextIOWrapper

import typer

from vllm_ascend_vit.cli.bench import bench
from vllm_ascend_vit.cli.doctor import doctor
from vllm_ascend_vit.cli.encode import encode
from vllm_ascend_vit.cli.plan import plan
from vllm_ascend_vit.cli.verify import verify

app = typer.Typer(
    help="Run, check and time Qwen3-VL's vision tower over several ranks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (encode, plan, doctor, verify, bench):
    app.command()(command)


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the locale cannot spell
    # These end a command as Ctrl-C does, by unwinding, so that it stops its ranks and removes its drafts.
    endings = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in endings:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        app()
    except (ValueError, OSError, RuntimeError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    finally:
        for number in endings:
            signal.signal(number, signal.SIG_DFL)
