"""One-line messages for input that pydantic refuses."""

from collections.abc import Callable

from pydantic import ValidationError


def one_line(error: ValidationError, label: Callable[[str], str] = str) -> str:
    """Each problem as "field: cause", with `label` giving the field as the user typed it."""
    problems = []
    for problem in error.errors():
        cause = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{label(str(problem['loc'][0]))}: {cause}" if problem["loc"] else cause)
    return "; ".join(problems)


def describe_error(error: Exception) -> str:
    return f"raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
