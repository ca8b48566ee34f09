"""Generated pictures of tables of two-digit numbers, with questions about them: the task of the test model."""

import functools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

READER = Path(__file__).parents[1] / "reader" / "model"
SHAPES = [(rows, columns) for rows in (2, 3, 4) for columns in (2, 3)]
CELL = 32  # pixels a side: one token of the tower's output
_INK_HEIGHT, _INK_WIDTH = 16, 22


@dataclass(frozen=True)
class Example:
    picture: Image.Image
    numbers: np.ndarray  # [rows, columns]
    question: str
    answer: str


def question_about(row, column):
    return f"row {row + 1} column {column + 1}?"


def spell(number):
    return f"{number:02d}"


def training_rng(seed):
    """A stream of random numbers that `held_out` never draws from."""
    return np.random.default_rng([0, seed])


def held_out(count, seed=0):
    """`count` examples from outside the training stream, taking the table shapes in turn."""
    rng = np.random.default_rng([1, seed])
    examples = []
    for index in range(count):
        numbers = rng.integers(100, size=SHAPES[index % len(SHAPES)])
        row, column = rng.integers(numbers.shape)
        picture = Image.fromarray(draw_table(numbers, rng)).convert("RGB")
        examples.append(Example(picture, numbers, question_about(row, column), spell(numbers[row, column])))
    return examples


def draw_table(numbers, rng):
    """Grey uint8 pixels, [rows * CELL, (columns + 1) * CELL].

    Each number starts near the right edge of its cell and runs into the next, so no token sees the whole of it.
    """
    rows, columns = numbers.shape
    font_size, indent = int(rng.integers(16, 19)), rng.integers(20, 29)
    ink = np.zeros((rows * CELL, (columns + 1) * CELL), np.float32)
    for (row, column), number in np.ndenumerate(numbers):
        top = row * CELL + rng.integers(6, 10)
        left = column * CELL + indent + rng.integers(3)
        ink[top : top + _INK_HEIGHT, left : left + _INK_WIDTH] = _ink_of(int(number), font_size)
    paper, pen = rng.uniform(200, 255), rng.uniform(0, 60)
    return (paper * (1 - ink) + pen * ink).astype(np.uint8)


@functools.cache
def _ink_of(number, font_size):
    canvas = Image.new("L", (_INK_WIDTH, _INK_HEIGHT))
    font = ImageFont.load_default(font_size)
    ImageDraw.Draw(canvas).text((0, _INK_HEIGHT - 2), spell(number), fill=255, font=font, anchor="ls")
    return np.asarray(canvas, np.float32) / 255
