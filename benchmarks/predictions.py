"""The table of predictions in docs/planning.md. Nothing is measured here."""

from vllm_ascend_vit.cli.options import grids_of
from vllm_ascend_vit.models import BUILT_IN_SHAPES
from vllm_ascend_vit.planning.cost import CostModel
from vllm_ascend_vit.planning.estimates import data_mode_estimate, plan_estimate, weights_mode_estimate
from vllm_ascend_vit.planning.planner import plan_batch
from vllm_ascend_vit.planning.profile import BUILT_IN_PROFILES
from vllm_ascend_vit.settings import Settings

SHAPE, RANKS = BUILT_IN_SHAPES["qwen3-vl-8b"][0], (2, 4, 8, 16)
BATCHES = {
    "256x256": (["256x256"], None),
    "1024x768": (["1024x768"], None),
    "1080p": (["1920x1080"], None),
    "4K": (["3840x2160"], None),
    "video, 64x640x360": (None, ["64x640x360"]),
    "16 of 1024x768": (["16x1024x768"], None),
}


def main() -> None:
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
    main()
