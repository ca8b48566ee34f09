"""vllm-ascend-vit bench --break-even"""

from typing import TYPE_CHECKING, Any

from rich.table import Table

from vllm_ascend_vit.cli import options
from vllm_ascend_vit.cli.options import Dtype, number_columns, results
from vllm_ascend_vit.settings import PREFIX

if TYPE_CHECKING:
    from vllm_ascend_vit.tools.measuring.break_even import BreakEven


def break_even(hidden_size: int, ranks: int, rounds: int, device: str | None, dtype: Dtype, json: bool) -> None:
    """Measure and print from how many tokens a step sequence parallelism pays."""
    if ranks < 2:
        raise ValueError("--break-even compares two ways to sum over the ranks: give --ranks 2 or more")

    from vllm_ascend_vit.devices import find_device
    from vllm_ascend_vit.tools.measuring.break_even import find_break_even
    from vllm_ascend_vit.tools.ranks import RankPool

    kind = find_device(device)
    with options.progress.status("Timing both ways"), RankPool(ranks, kind.type) as pool:
        found = pool.run(find_break_even, hidden_size, dtype.torch, rounds)[0]

    setting = {"device": kind.name(), "dtype": dtype.value, "ranks": ranks, "hidden_size": hidden_size}
    if json:
        options.print_json(setting | as_json(found))
    else:
        results.print("{device}, {dtype}, {ranks} ranks, hidden size {hidden_size:,}".format(**setting))
        results.print("One sum over the ranks, residual add and norm; a layer has two.\n", as_table(found))
        results.print(f"\n{advice(found)}", soft_wrap=True)


def as_json(found: "BreakEven") -> dict[str, Any]:
    rows = [
        {"tokens": row.tokens, "stock": row.stock.samples, "sharded": row.sharded.samples} for row in found.comparisons
    ]
    return {"break_even_tokens": found.tokens, "seconds": rows}


def as_table(found: "BreakEven") -> Table:
    table = Table(*number_columns("tokens", "stock", "spread", "sharded", "spread", "stock / sharded"), box=None)
    for row in found.comparisons:
        ways = (row.stock, row.sharded)
        cells = [cell for way in ways for cell in (f"{way.median * 1e3:.3f} ms", f"{way.spread:.0%}")]
        table.add_row(f"{row.tokens:,}", *cells, f"{row.stock.median / row.sharded.median:.2f}x")
    return table


def advice(found: "BreakEven") -> str:
    variable = PREFIX + "SP_MIN_TOKENS"
    if found.tokens is None:
        return f"Sequence parallelism does not pay at {found.comparisons[-1].tokens:,} tokens: leave {variable} unset."
    return f"Sequence parallelism pays from {found.tokens:,} tokens a step: {variable}={found.tokens}"
