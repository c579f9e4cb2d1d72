"""A modelled workload, printed by stage."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

HEADINGS = ("modelled s", "share", "kernels", "GB moved", "TFLOP", "peak GB", "programs", "compiled in, s")


def show(name: str, modelled: dict[str, Any], console: Console) -> None:
    columns = (Column(heading, justify="right") for heading in HEADINGS)
    table = Table("stage", *columns, box=box.SIMPLE_HEAD, show_edge=False)

    def add(label: str, cost: dict[str, Any]) -> None:
        cells = [f"{cost['seconds']:.3f}", f"{cost['seconds'] / modelled['seconds']:.1%}", f"{cost['kernels']:,.0f}"]
        cells += [f"{cost['bytes'] / 1e9:,.1f}", f"{cost['flops'] / 1e12:,.1f}"]
        if "programs" in cost:
            cells += [f"{cost['peak_bytes'] / 1e9:.1f}", str(cost["programs"]), f"{cost['compile_seconds']:.1f}"]
        table.add_row(label, *cells)

    for stage_name, stage in modelled["stages"].items():
        add(stage_name, stage)
        for scope, cost in stage["scopes"].items():
            if scope != stage_name:
                add(f"  {scope}", cost)
    add("all", modelled)
    result = f"Modelled, not measured: {modelled['seconds']:.3g} s on one H100"
    if "ms_a_token" in modelled:
        result += f", or {modelled['ms_a_token']:.2f} ms a token"
    console.print(f"\nh100 {name}: {modelled['setting']}\n", style="bold")
    console.print(table)
    console.print(f"\n{result}.")
