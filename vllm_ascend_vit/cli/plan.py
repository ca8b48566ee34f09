"""vllm-ascend-vit plan"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from rich.filesize import decimal
from rich.table import Table
from rich.text import Text
from typer import Option

from vllm_ascend_vit.cli import options
from vllm_ascend_vit.cli.options import Dtype, duration, number_columns, results
from vllm_ascend_vit.planning.cost import CostModel
from vllm_ascend_vit.planning.estimates import data_mode_estimate, plan_estimate, weights_mode_estimate
from vllm_ascend_vit.planning.first_token import HOST_MACHINE, HOST_TIMES, LanguageModel
from vllm_ascend_vit.planning.plan import Grid, rank_share
from vllm_ascend_vit.planning.planner import plan_batch
from vllm_ascend_vit.planning.profile import BUILT_IN_PROFILES, DeviceProfile, load_profile
from vllm_ascend_vit.planning.shape import TowerShape, VisionShape
from vllm_ascend_vit.settings import PREFIX, settings

_BAR_COLUMNS = 36
STAGES = {"host_measured": "host, measured", "tower_predicted": "tower", "prefill_predicted": "prefill"}
_LABELS = {"ours": "this plan", "vllm_data": "vLLM, data mode", "vllm_weights": "vLLM, weights mode"}


def plan(
    model: options.ShapeOption = "qwen3-vl-8b",
    images: options.ImagesOption = None,
    videos: options.VideosOption = None,
    audio: options.AudioOption = None,
    ranks: options.RanksOption = 2,
    profile: Annotated[
        str | None, Option(help=f"A saved profile, or one of {', '.join(BUILT_IN_PROFILES)}. By default 910b.")
    ] = None,
    calibrate: Annotated[
        Path | None, Option(dir_okay=False, help="Measure this machine's ranks, save the profile here and use it.")
    ] = None,
    device: options.DeviceOption = None,
    dtype: options.DtypeOption = Dtype.bfloat16,
    json: options.JsonOption = False,
) -> None:
    """Show how a batch would be split, with its predicted time beside vLLM's two modes."""
    shape, grids = options.batch_of(model, images, videos, audio)
    if calibrate and profile:
        raise ValueError("--calibrate makes a profile, so it cannot be given with --profile")
    if calibrate:
        constants = _calibrate(calibrate, shape, ranks, device, dtype)
    else:
        constants = load_profile(profile or settings().profile or "910b")
    cost = CostModel(shape, constants, ranks, 4 if dtype is Dtype.float32 else 2)
    report = report_on(grids, cost, options.language_model_of(model) if isinstance(shape, VisionShape) else None)
    if json:
        options.print_json(report)
    else:
        _draw(report)


def _calibrate(path: Path, shape: TowerShape, ranks: int, device: str | None, dtype: Dtype) -> DeviceProfile:
    from vllm_ascend_vit.encoding.file import replacing, writing
    from vllm_ascend_vit.tools.measuring.calibrate import calibrate
    from vllm_ascend_vit.tools.ranks import RankPool

    if ranks < 2:
        raise ValueError("--calibrate measures the links too, so it needs at least 2 ranks")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: there is no folder {path.parent}")
    if path.exists():
        load_profile(str(path.absolute()))  # only a profile is overwritten
    with options.progress.status("Measuring"), RankPool(ranks, device) as pool:
        constants = pool.run(calibrate, shape, dtype.torch)[0]
    with replacing(path) as draft, writing(draft) as file:
        file.write(f"{constants.model_dump_json(indent=2)}\n".encode())
    options.progress.print(f"Saved. To serve with it, set {PREFIX}PROFILE={path.absolute()}", soft_wrap=True)
    return constants


def report_on(grids: Sequence[Grid], cost: CostModel, text: LanguageModel | None) -> dict[str, Any]:
    passes = plan_batch(grids, cost, settings().patch_budget, settings().plan)
    estimates = [plan_estimate(passes, cost), data_mode_estimate(grids, cost), weights_mode_estimate(grids, cost)]
    shares = [rank_share(passes, rank) for rank in range(cost.ranks)]
    report: dict[str, Any] = {
        "profile": cost.profile.model_dump(mode="json"),
        "patches": sum(map(cost.shape.patches, grids)),
        "frames": len(cost.shape.frames(grids)),
        "shared_frames": sum(len(one.shared) for one in passes),
        "passes": len(passes),
        "patches_by_rank": [{"whole": whole, "shared": shared} for whole, shared in shares],
        "predicted": {name: each and each._asdict() for name, each in zip(_LABELS, estimates, strict=True)},
    }
    return report | ({"first_token": _first_token(grids, cost, text, report["predicted"])} if text else {})


def _first_token(grids: Sequence[Grid], cost: CostModel, text: LanguageModel, towers: dict[str, Any]) -> dict[str, Any]:
    """Stock's tower is in the better of its two modes."""
    ours, *stock = (one["seconds"] for one in towers.values() if one)
    prefill = text.prefill_seconds(sum(map(cost.shape.patches, grids)) // cost.shape.merge_unit, cost)
    rows = [
        {
            "vllm": release,
            "side": side,
            "host_measured": host.seconds(grids, cost.shape),
            "tower_predicted": ours if side == "ours" else min(stock),
            "prefill_predicted": prefill,
        }
        for (release, side), host in HOST_TIMES.items()
    ]
    return {"host_measured_on": HOST_MACHINE, "seconds": rows}


def _draw_first_token(report: dict[str, Any]) -> None:
    table = Table("first token", *number_columns(*STAGES.values(), "total", "over ours"), box=None)
    totals = {(row["vllm"], row["side"]): sum(row[stage] for stage in STAGES) for row in report["seconds"]}
    for row, ((release, side), total) in zip(report["seconds"], totals.items(), strict=True):
        times = map(duration, (*(row[stage] for stage in STAGES), total))
        table.add_row(f"vLLM {release}, {side}", *times, f"{total / totals[release, 'ours']:.2f}x")
    results.print("", table, "\nTower and prefill are predicted. The host's time was measured for JPEG and")
    results.print(f"H.264 files on {report['host_measured_on']}, and is scaled to these sizes.")


def _draw(report: dict[str, Any]) -> None:
    results.print(
        "Patches: {patches:,}   frames: {frames:,} ({shared_frames:,} shared)   passes: {passes:,}\n".format(**report)
    )
    solid, shaded = "#=" if results.options.ascii_only else "\N{FULL BLOCK}\N{MEDIUM SHADE}"
    most = max(sum(share.values()) for share in report["patches_by_rank"])
    bars = Table("rank", "", *number_columns(f"{solid} whole", f"{shaded} shared"), box=None)
    for rank, share in enumerate(report["patches_by_rank"]):
        whole, both = (round(_BAR_COLUMNS * patches / most) for patches in (share["whole"], sum(share.values())))
        bar = Text.assemble((solid * whole, "green"), (shaded * (both - whole), "cyan"))
        bars.add_row(str(rank), bar, f"{share['whole']:,}", f"{share['shared']:,}")
    results.print(bars, "")

    times = Table("", *number_columns("predicted time", "over ours", "bytes moved"), box=None)
    for name, estimate in report["predicted"].items():
        if estimate is None:
            times.add_row(_LABELS[name], "not for sound" if name == "vllm_data" else "heads don't divide")
        else:
            ratio = estimate["seconds"] / report["predicted"]["ours"]["seconds"]
            times.add_row(
                _LABELS[name], duration(estimate["seconds"]), f"{ratio:.2f}x", decimal(estimate["bytes_sent"])
            )
    source = "measured" if report["profile"]["measured"] else "estimated, not measured"
    results.print(times, f"\nPredictions from profile {report['profile']['name']} ({source}).")
    results.print("vLLM's modes are costed with our kernels, so only the split differs.")
    if "first_token" in report:
        _draw_first_token(report["first_token"])
