"""Generated questions in both of TextVQA's layouts, and the command as a user runs it."""

import json
import subprocess
import sys

from tests.support.environments import ROOT
from tests.support.tables import READER

ANNOTATORS = 10


def _save_pictures(folder, examples):
    (folder / "train_images").mkdir(parents=True)
    for index, example in enumerate(examples):
        example.picture.save(folder / "train_images" / f"table{index}.jpg", quality=95)


def question_id(index):
    return 1000 + index


def authors_layout(folder, examples):
    _save_pictures(folder, examples)
    data = [
        {
            "question": example.question,
            "image_id": f"table{index}",
            "image_width": example.picture.width,
            "image_height": example.picture.height,
            "answers": [example.answer] * ANNOTATORS,
            "question_id": question_id(index),
            "set_name": "val",
        }
        for index, example in enumerate(examples)
    ]
    (folder / "TextVQA_0.5.1_val.json").write_text(json.dumps({"dataset_type": "val", "data": data}))
    return folder


def aisbench_layout(folder, examples):
    """With image paths from another machine, and the annotations in another order than the questions."""
    _save_pictures(folder, examples)
    questions, annotations = [], []
    for index, example in enumerate(examples):
        key = {"question_id": question_id(index)}
        questions.append(key | {"image": f"data/textvqa/train_images/table{index}.jpg", "question": example.question})
        answers = [{"answer": example.answer, "answer_confidence": "yes", "answer_id": n} for n in range(ANNOTATORS)]
        annotations.insert(0, key | {"answers": answers})
    (folder / "textvqa_json").mkdir()
    (folder / "textvqa_json/textvqa_val.jsonl").write_text("".join(json.dumps(one) + "\n" for one in questions))
    (folder / "textvqa_json/textvqa_val_annotations.json").write_text(json.dumps({"annotations": annotations}))
    return folder


def command(folder, *arguments):
    """The test model was trained on bare questions. The run's files go to `folder`/runs."""
    words = [sys.executable, "-m", "benchmarks.textvqa", READER, folder, "--out", folder / "runs"]
    return [str(word) for word in [*words, "--prompt", "{question}", *arguments]]


def run(folder, *arguments, **options):
    return subprocess.run(command(folder, *arguments), cwd=ROOT, capture_output=True, text=True, timeout=600, **options)
