"""vllm-ascend-vit doctor"""

from collections.abc import Iterator
from dataclasses import asdict
from typing import Annotated

from rich.table import Table
from typer import Option

from vllm_ascend_vit.cli import options
from vllm_ascend_vit.cli.options import Dtype, results
from vllm_ascend_vit.tools.checking import installation
from vllm_ascend_vit.tools.checking.findings import Finding, Trial


def doctor(
    ranks: options.RanksOption = 1,
    model: options.ShapeOption = "qwen3-vl-8b",
    device: options.DeviceOption = None,
    dtype: options.DtypeOption = Dtype.bfloat16,
    timeout: Annotated[int, Option(min=1, help="Seconds to wait for the ranks in each check.")] = 300,
    json: options.JsonOption = False,
) -> None:
    """Check the installation, the device, every kernel and the collectives."""
    sections: dict[str, list[Finding]] = {}
    with options.progress.status("Checking") as status:
        for section, finding in examine(ranks, model, device, dtype, timeout):
            sections.setdefault(section, []).append(finding)
            status.update(f"Checked {finding.name}")

    failed = [finding.name for findings in sections.values() for finding in findings if finding.status == "failed"]
    if json:
        report = {section: list(map(asdict, findings)) for section, findings in sections.items()}
        options.print_json({"ok": not failed, "ranks": ranks, "dtype": dtype.value} | report)
    else:
        for section, findings in sections.items():
            results.print(section, as_table(findings), "")
    if failed:
        raise RuntimeError(f"these checks failed: {'; '.join(failed)}")
    if not json:
        results.print("No check failed.")


def examine(ranks: int, model: str, device: str | None, dtype: Dtype, timeout: int) -> Iterator[tuple[str, Finding]]:
    yield from (("versions", finding) for finding in installation.versions())
    configuration, libraries = installation.configuration(), installation.libraries()
    yield from (("installation", finding) for finding in (configuration, installation.plugin(), libraries))
    if libraries.status != "failed":
        from vllm_ascend_vit.tools.checking import machine

        pool = machine.Ranks(ranks, device, timeout, default_settings=configuration.status == "failed")
        yield from machine.examine(pool, options.shape_of(model), dtype.torch)


def as_table(findings: list[Finding]) -> Table:
    table = Table(box=None, show_header=False)
    table.add_column(min_width=7)
    table.add_column(min_width=22)
    table.add_column(overflow="fold")
    for finding in findings:
        lines = [*map(describe, finding.candidates)] or [finding.detail]
        table.add_row(finding.status, finding.name, "\n".join(filter(None, [*lines, finding.advice])))
    return table


def describe(trial: Trial) -> str:
    if trial.failure:
        return f"{trial.name}: dropped, since it {trial.failure}"
    time = "not timed" if trial.seconds is None else f"{trial.seconds * 1e6:,.0f} us"
    return f"{trial.name}: error {trial.error:.0e}, {time}{', chosen' if trial.chosen else ''}"
