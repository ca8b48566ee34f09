import json

import numpy as np
import pytest
from PIL import Image

from benchmarks.textvqa import dataset
from tests.accuracy.support import aisbench_layout, authors_layout
from tests.support.tables import held_out

EXAMPLES = held_out(4)
layouts = pytest.mark.parametrize("layout", [authors_layout, aisbench_layout])


def contents(items):
    return [(item.question_id, item.question, item.answers, item.image.read_bytes()) for item in items]


def test_both_layouts_give_the_same_items(tmp_path):
    items = dataset.load(authors_layout(tmp_path / "authors", EXAMPLES))
    assert contents(items) == contents(dataset.load(aisbench_layout(tmp_path / "aisbench", EXAMPLES)))
    assert [(item.question, item.answers) for item in items] == [(e.question, (e.answer,) * 10) for e in EXAMPLES]


def test_what_we_write_is_aisbenchs_layout_with_absolute_paths(tmp_path):
    items = dataset.load(authors_layout(tmp_path / "authors", EXAMPLES))
    dataset.write(items, tmp_path)
    assert dataset.load(tmp_path) == items


@layouts
def test_pictures_may_be_elsewhere(tmp_path, layout):
    expected = contents(dataset.load(layout(tmp_path, EXAMPLES)))
    elsewhere = (tmp_path / "train_images").rename(tmp_path / "my pictures")
    assert contents(dataset.load(tmp_path, images=elsewhere)) == expected


@layouts
def test_only_the_pictures_asked_about_must_exist(tmp_path, layout):
    (layout(tmp_path, EXAMPLES) / "train_images/table2.jpg").unlink()
    assert len(dataset.load(tmp_path, limit=2)) == 2
    with pytest.raises(FileNotFoundError, match=r"1 of 4 images are missing, first table2\.jpg"):
        dataset.load(tmp_path)


def test_a_file_that_is_no_picture_is_named(tmp_path):
    (authors_layout(tmp_path, EXAMPLES) / "train_images/table1.jpg").write_text("version https://git-lfs")
    with pytest.raises(OSError, match=r"table1\.jpg"):
        dataset.load(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[1].pop("answers"), "val.json: answers: Field required"),
        (lambda data: data[1].pop("image_id"), "val.json: the field 'image_id' is missing"),
        (lambda data: data.append(data[0]), "question 1000 more than once"),
        (lambda data: data.clear(), "has no questions"),
    ],
)
def test_bad_questions_are_refused(tmp_path, damage, message):
    file = authors_layout(tmp_path, EXAMPLES) / dataset.AUTHORS_FILE
    content = json.loads(file.read_text())
    damage(content["data"])
    file.write_text(json.dumps(content))
    with pytest.raises(ValueError, match=message):
        dataset.load(tmp_path)


def test_a_question_without_annotations_is_refused(tmp_path):
    (aisbench_layout(tmp_path, EXAMPLES) / "textvqa_json" / dataset.ANNOTATIONS_FILE).write_text('{"annotations": []}')
    with pytest.raises(ValueError, match="question 1000 has no answers"):
        dataset.load(tmp_path)


def test_unseen_copies_of_one_picture_differ_in_bytes_but_not_in_pixels(tmp_path):
    first = dataset.load(authors_layout(tmp_path, EXAMPLES))[0]
    copies = dataset.unseen_copies([first, first.model_copy(update={"question_id": 1})], tmp_path)
    assert len({item.image.read_bytes() for item in [first, *copies]}) == 3
    for copy in copies:
        np.testing.assert_array_equal(Image.open(copy.image), Image.open(first.image))
