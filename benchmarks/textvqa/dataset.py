"""Reads TextVQA in its authors' layout or in AISBench's, and writes it in AISBench's."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

from PIL import Image
from pydantic import BaseModel, Field, ValidationError

from vllm_ascend_vit.validation import one_line

AUTHORS_FILE = "TextVQA_0.5.1_val.json"
AISBENCH_FILE = "textvqa_val.jsonl"
ANNOTATIONS_FILE = "textvqa_val_annotations.json"
# The validation pictures are published in the archive of the training pictures.
IMAGE_FOLDERS = ("train_images", "train_val_images/train_images", "train_val_images", "images")


class Item(BaseModel, frozen=True):
    question_id: int
    question: str
    image: Path
    answers: tuple[str, ...] = Field(min_length=1)


def load(folder: Path, images: Path | None = None, limit: int | None = None) -> list[Item]:
    """The first `limit` questions, each with the absolute path of a picture that opens."""
    items = _read(folder)[:limit]
    if not items:
        raise ValueError(f"{folder} has no questions")
    folders = [images] if images else [folder / name for name in IMAGE_FOLDERS]
    paths = {item.image: _locate(item.image, folders) for item in items}
    if missing := [stated.name for stated, path in paths.items() if path is None]:
        raise FileNotFoundError(
            f"{len(missing)} of {len(paths)} images are missing, first {missing[0]}; "
            f"looked in {', '.join(map(str, folders))}"
        )
    for path in paths.values():
        Image.open(path).close()
    return [item.model_copy(update={"image": paths[item.image]}) for item in items]


def write(items: list[Item], folder: Path) -> Path:
    """Returns the file of questions. AISBench finds the annotations beside it."""
    questions = [item.model_dump_json(exclude={"answers"}) + "\n" for item in items]
    (folder / AISBENCH_FILE).write_text("".join(questions), encoding="utf-8")
    # AISBench's scorer takes equal entries for one annotator, so without distinct ids a right answer scores 0.
    annotations = [
        {
            "question_id": item.question_id,
            "answers": [{"answer": answer, "answer_id": index} for index, answer in enumerate(item.answers)],
        }
        for item in items
    ]
    (folder / ANNOTATIONS_FILE).write_text(json.dumps({"annotations": annotations}))
    return folder / AISBENCH_FILE


def unseen_copies(items: list[Item], folder: Path) -> list[Item]:
    """The same questions, with pictures that no server can have cached.

    vLLM keys its processor, encoder and prefix caches on a hash of the file, and decoders ignore trailing bytes.
    Unlike emptying the caches, this works on any running server, and when two questions share a picture.
    """
    copies = [item.model_copy(update={"image": folder / f"{item.question_id}{item.image.suffix}"}) for item in items]
    for item, copy in zip(items, copies, strict=True):
        copy.image.write_bytes(item.image.read_bytes() + uuid4().bytes)
    return copies


def _read(folder: Path) -> list[Item]:
    readers = {
        AUTHORS_FILE: _read_authors,
        f"textvqa_json/{AISBENCH_FILE}": _read_aisbench,
        AISBENCH_FILE: _read_aisbench,
    }
    for name, reader in readers.items():
        if (folder / name).is_file():
            items = reader(folder / name)
            if repeated := [key for key, count in Counter(item.question_id for item in items).items() if count > 1]:
                raise ValueError(f"{folder / name} has question {repeated[0]} more than once")
            return items
    raise FileNotFoundError(f"{folder} is not a TextVQA folder: it has none of {', '.join(readers)}")


def _read_authors(file: Path) -> list[Item]:
    with _parsing(file):
        entries = json.loads(file.read_bytes())["data"]
        return [Item.model_validate({**entry, "image": f"{entry['image_id']}.jpg"}) for entry in entries]


def _read_aisbench(file: Path) -> list[Item]:
    with _parsing(file.with_name(ANNOTATIONS_FILE)) as annotations:
        answers = {
            entry["question_id"]: [answer["answer"] for answer in entry["answers"]]
            for entry in json.loads(annotations.read_bytes())["annotations"]
        }
    with _parsing(file):
        entries = [json.loads(line) for line in file.read_bytes().splitlines() if line.strip()]
        for entry in entries:
            if entry["question_id"] not in answers:
                raise ValueError(f"question {entry['question_id']} has no answers in {ANNOTATIONS_FILE}")
        return [Item.model_validate({**entry, "answers": answers[entry["question_id"]]}) for entry in entries]


@contextmanager
def _parsing(file: Path) -> Iterator[Path]:
    try:
        yield file
    except ValidationError as error:
        raise ValueError(f"{file}: {one_line(error)}") from None
    except KeyError as error:
        raise ValueError(f"{file}: the field {error} is missing") from None
    except (ValueError, TypeError) as error:
        raise ValueError(f"{file}: {error}") from None


def _locate(stated: Path, folders: list[Path]) -> Path | None:
    """AISBench's layout states paths on the machine that wrote it, so the file's name is tried first."""
    candidates = [*(folder / stated.name for folder in folders), stated]
    return next((path.resolve() for path in candidates if path.is_file()), None)
