"""Runs `ais_bench` against a server and reads what it leaves. It exits 0 whatever happens, so only its files count."""

import csv
import json
import os
import re
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from rich.progress import MofNCompleteColumn, Progress

from benchmarks.textvqa import dataset
from benchmarks.textvqa.dataset import Item
from benchmarks.textvqa.servers import Endpoint
from tests.support.environments import ROOT
from vllm_ascend_vit.cli.options import progress
from vllm_ascend_vit.tools.processes import supervised

EXECUTABLE = ROOT / ".venv-aisbench/bin/ais_bench"
# What AISBench's own TextVQA task asks, and so what the published scores were measured with.
PROMPT = "{question} Answer the question using a single word or phrase."

_CONFIG = """\
from mmengine.config import read_base
from ais_bench.benchmark.models import VLLMCustomAPIChat

with read_base():
    from ais_bench.benchmark.configs.datasets.textvqa.textvqa_gen_base64 import textvqa_datasets as datasets

datasets[0]["path"] = {questions!r}
datasets[0]["infer_cfg"]["prompt_template"]["template"]["round"][0]["prompt_mm"]["text"]["text"] = {prompt!r}
models = [{model!r}]
models[0]["type"] = VLLMCustomAPIChat
summarizer = dict(attr="accuracy")
"""


@dataclass(frozen=True)
class Accuracy:
    score: float  # percent
    answers: list[str]  # in the order of the items


@dataclass(frozen=True)
class Speed:
    requests: int
    median_first_token_ms: float
    p99_first_token_ms: float
    requests_per_second: float
    output_tokens_per_second: float


@dataclass(frozen=True)
class AISBench:
    prompt: str = PROMPT
    concurrency: int = 16
    max_tokens: int = 64
    patience: float = 1800  # seconds without an answer

    def __post_init__(self) -> None:
        if "{question}" not in self.prompt:
            raise ValueError(f"the prompt {self.prompt!r} does not contain {{question}}")
        if not EXECUTABLE.is_file():
            raise FileNotFoundError(f"{EXECUTABLE} is missing; run `make env-aisbench`")

    def accuracy(self, server: Endpoint, items: list[Item], folder: Path) -> Accuracy:
        # Not streamed: AISBench takes a stream that breaks off with an error for an answer.
        self._run("all", server, items, folder, stream=False, generation_kwargs={"temperature": 0})
        answered = _records(folder, "*/predictions/server/textvqa.jsonl")
        _require_answers(answered, items, folder)
        score = json.loads(_result(folder, "*/results/server/textvqa.json"))["accuracy"]
        return Accuracy(score, [answered[index]["prediction"] for index in range(len(items))])

    def speed(self, server: Endpoint, items: list[Item], folder: Path, tokenizer: Path) -> Speed:
        with TemporaryDirectory() as pictures:
            unseen = dataset.unseen_copies(items, Path(pictures))
            # The salt keeps earlier requests from supplying the text in front of the picture.
            options = {"temperature": 0, "cache_salt": uuid4().hex}
            self._run("perf", server, unseen, folder, stream=True, generation_kwargs=options, path=str(tokenizer))
        details = _records(folder, "*/performances/server/textvqa_details.jsonl")
        # Only a stream that ran to its end has a token count.
        _require_answers(
            {i: one for i, one in details.items() if one["success"] and one["output_tokens"]}, items, folder
        )
        rows = csv.DictReader(_result(folder, "*/performances/server/textvqa.csv").splitlines())
        (first_token,) = (row for row in rows if row["Performance Parameters"] == "TTFT")
        totals = json.loads(_result(folder, "*/performances/server/textvqa.json"))
        cells = [first_token["Median"], first_token["P99"]]
        cells += [totals[name]["total"] for name in ("Request Throughput", "Output Token Throughput")]
        return Speed(len(items), *(float(cell.split()[0]) for cell in cells))

    def _run(self, mode: str, server: Endpoint, items: list[Item], folder: Path, **model: Any) -> None:
        folder.mkdir(parents=True)
        model |= {"attr": "service", "abbr": "server", "url": server.url, "model": server.model}
        # `retry` counts attempts: a request that fails once has failed.
        model |= {"retry": 1, "request_rate": 0, "batch_size": self.concurrency, "max_out_len": self.max_tokens}
        questions = str(dataset.write(items, folder))
        config = _CONFIG.format(questions=questions, prompt=self.prompt, model=model)
        (folder / "config.py").write_text(config, encoding="utf-8")

        # --debug prints progress instead of drawing it. A warm-up would send the first question twice.
        command = [EXECUTABLE, "config.py", "--mode", mode, "--work-dir", ".", "--debug", "--num-warmups", 0]
        env = os.environ | {"no_proxy": "*", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        env.pop("PYTHONPATH", None)  # CANN's set_env.sh points it at packages for another interpreter
        with supervised(command, _log(folder), cwd=folder, env=env) as process:
            self._follow(process, folder, len(items))

    def _follow(self, process: Popen, folder: Path, total: int) -> None:
        finished, last_change = 0, time.monotonic()
        with (
            _log(folder).open(errors="replace") as log,
            Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=progress) as bar,
        ):
            task = bar.add_task(f"  {folder.name}", total=total)
            while process.poll() is None:
                time.sleep(0.25)
                count = max(map(int, re.findall(r"FIN(?:ISH)?=(\d+)", log.read())), default=0)
                if count > finished:
                    finished, last_change = count, time.monotonic()
                    bar.update(task, completed=finished)
                if time.monotonic() - last_change > self.patience:
                    raise TimeoutError(
                        f"no progress for {self.patience:g} s after {finished} of {total} requests; see {_log(folder)}"
                    )


def _log(folder: Path) -> Path:
    return folder / "aisbench.log"


def _records(folder: Path, pattern: str) -> dict[int, Any]:
    """By the item's index."""
    records = [json.loads(line) for file in folder.glob(pattern) for line in file.read_bytes().splitlines()]
    return {record["id"]: record for record in records}


def _require_answers(answered: dict[int, Any], items: list[Item], folder: Path) -> None:
    if failed := [index for index in range(len(items)) if index not in answered]:
        errors = _records(folder, "*/*/server/textvqa_failed.jsonl")
        reasons = Counter(errors[index]["error_info"] if index in errors else "no whole answer" for index in failed)
        raise RuntimeError(
            f"{len(failed)} of {len(items)} requests failed, first question {items[failed[0]].question_id}: "
            f"{'; '.join(f'{reason} ({count})' for reason, count in reasons.most_common(3))}; see {_log(folder)}"
        )


def _result(folder: Path, pattern: str) -> str:
    for file in folder.glob(pattern):
        return file.read_text(encoding="utf-8")
    raise RuntimeError(f"AISBench wrote no {pattern}; see {_log(folder)}")
