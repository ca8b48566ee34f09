"""The tables of predictions in docs/planning.md. Nothing is measured here."""

from vllm_ascend_vit.cli.options import grids_of
from vllm_ascend_vit.cli.plan import STAGES, report_on
from vllm_ascend_vit.models import BUILT_IN_SHAPES, LANGUAGE_MODELS
from vllm_ascend_vit.planning.cost import CostModel
from vllm_ascend_vit.planning.estimates import data_mode_estimate, plan_estimate, weights_mode_estimate
from vllm_ascend_vit.planning.planner import plan_batch
from vllm_ascend_vit.planning.profile import BUILT_IN_PROFILES
from vllm_ascend_vit.settings import Settings

MODEL, RELEASES = "qwen3-vl-8b", ("0.23", "0.36")
SHAPE, RANKS = BUILT_IN_SHAPES[MODEL][0], (2, 4, 8, 16)
BATCHES = {
    "256x256": (["256x256"], None),
    "1024x768": (["1024x768"], None),
    "1080p": (["1920x1080"], None),
    "4K": (["3840x2160"], None),
    "video, 64x640x360": (None, ["64x640x360"]),
    "16 of 1024x768": (["16x1024x768"], None),
}


def first_tokens() -> None:
    print("| batch | ranks |", " | ".join(f"vLLM {release}" for release in RELEASES), "|")
    print("| --- " * (2 + len(RELEASES)) + "|")
    for name, sizes in BATCHES.items():
        for ranks in (2, 8):
            cost = CostModel(SHAPE, BUILT_IN_PROFILES["910b"], ranks, 2)
            rows = report_on(grids_of(*sizes, SHAPE), cost, LANGUAGE_MODELS[MODEL])["first_token"]["seconds"]
            totals = {(row["vllm"], row["side"]): 1e3 * sum(row[stage] for stage in STAGES) for row in rows}
            cells = [f"**{totals[one, 'ours']:.0f}** / {totals[one, 'stock']:.0f}" for one in RELEASES]
            print(f"| {name} | {ranks} |", " | ".join(cells), "|")


def towers() -> None:
    print("| card | batch |", " | ".join(f"{ranks} ranks" for ranks in RANKS), "|")
    print("| --- " * (2 + len(RANKS)) + "|")
    for card in ("910b", "910c"):
        for name, sizes in BATCHES.items():
            grids, cells = grids_of(*sizes, SHAPE), []
            for ranks in RANKS:
                cost = CostModel(SHAPE, BUILT_IN_PROFILES[card], ranks, 2)
                plan = plan_batch(grids, cost, Settings().patch_budget)
                estimates = (
                    plan_estimate(plan, cost),
                    data_mode_estimate(grids, cost),
                    weights_mode_estimate(grids, cost),
                )
                ours, data, weights = (f"{estimate.seconds * 1e3:.0f}" for estimate in estimates)
                cells.append(f"**{ours}**{'' if any(one.shared for one in plan) else ' w'} / {data} / {weights}")
            print(f"| {card.upper()} | {name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    first_tokens()
    print()
    towers()
