"""What was measured, the verdict on it, and how both are printed."""

from dataclasses import asdict, dataclass
from typing import Any

from rich.table import Table

from benchmarks.textvqa.aisbench import Accuracy, Speed
from benchmarks.textvqa.dataset import Item
from benchmarks.textvqa.servers import Side
from vllm_ascend_vit.cli.options import number_columns, results

_SPEED_ROWS = {
    "requests": ("timed requests", "d"),
    "median_first_token_ms": ("first token, median (ms)", ".1f"),
    "p99_first_token_ms": ("first token, P99 (ms)", ".1f"),
    "requests_per_second": ("requests/s", ".2f"),
    "output_tokens_per_second": ("output tokens/s", ".1f"),
}


@dataclass(frozen=True)
class Outcome:
    accuracy: Accuracy
    speed: Speed | None
    evidence: list[str]


@dataclass(frozen=True)
class Gate:
    min_score: float | None = None
    max_gap: float | None = None

    def failures(self, scores: dict[Side, float]) -> list[str]:
        found = []
        # Scores are sums of thirds and tenths: rounding keeps one that is exactly at a limit inside it.
        if self.min_score is not None and round(scores["ours"], 6) < self.min_score:
            found.append(f"ours scores {scores['ours']:.2f}, under {self.min_score:g}")
        if self.max_gap is not None and (gap := round(abs(scores["ours"] - scores["stock"]), 6)) > self.max_gap:
            found.append(f"ours and stock are {gap:.2f} points apart, over {self.max_gap:g}")
        return found


@dataclass(frozen=True)
class Report:
    items: list[Item]
    outcomes: dict[Side, Outcome]
    gate: Gate

    @property
    def failures(self) -> list[str]:
        return self.gate.failures({side: outcome.accuracy.score for side, outcome in self.outcomes.items()})

    @property
    def differences(self) -> list[dict[str, Any]]:
        rows = []
        for index, item in enumerate(self.items):
            answers = {side: outcome.accuracy.answers[index] for side, outcome in self.outcomes.items()}
            if len(set(answers.values())) > 1:
                expected = max(item.answers, key=item.answers.count)
                rows.append(item.model_dump(mode="json", exclude={"answers"}) | {"expected": expected} | answers)
        return rows

    def as_json(self) -> dict[str, Any]:
        sides = {
            side: {"score": one.accuracy.score, "speed": one.speed and asdict(one.speed), "evidence": one.evidence}
            for side, one in self.outcomes.items()
        }
        return {"questions": len(self.items), **sides, "differences": self.differences, "failures": self.failures}

    def print(self) -> None:
        for side, outcome in self.outcomes.items():
            for line in outcome.evidence:
                results.print(f"{side}: {line}", soft_wrap=True)
        if len(self.outcomes) > 1:
            self._print_differences()
        self._print_figures()
        if self.gate != Gate():
            results.print(f"\nFAILED: {'; '.join(self.failures)}" if self.failures else "\nPASSED", soft_wrap=True)

    def _print_differences(self) -> None:
        differences = self.differences
        results.print(f"\n{len(differences)} of {len(self.items)} answers differ")
        if differences:
            columns = ("question_id", "question", "expected", "stock", "ours")
            table = Table(*columns, box=None)
            for row in differences:
                table.add_row(*(str(row[column]) for column in columns))
            results.print(table)

    def _print_figures(self) -> None:
        outcomes = self.outcomes.values()
        table = Table("", *number_columns(*self.outcomes), box=None)
        table.add_row(f"score on {len(self.items)} questions", *(f"{one.accuracy.score:.2f}" for one in outcomes))
        if all(one.speed for one in outcomes):
            for field, (label, style) in _SPEED_ROWS.items():
                table.add_row(label, *(format(getattr(one.speed, field), style) for one in outcomes))
        results.print("", table)
