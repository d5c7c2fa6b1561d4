"""The tables and the chart of the races."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.optim.race import OURS, PEERS, Run

Results = dict[str, dict[str, list[Run]]]


def table(results: Results) -> str:
    """Medians over the seeds. A seed counts as ahead if it ends at or below AdamW's loss on the same seed."""
    lines = [
        "| Problem | Optimizer | Steps | Time / AdamW's | Final loss | Its range | Seeds ahead | Test loss |",
        "|---|---|" + "--:|" * 6,
    ]
    for problem, optimizers in results.items():
        adam = next(iter(optimizers.values()))
        for name, runs in optimizers.items():
            losses = [run.loss for run in runs]
            cells = [
                problem if runs is adam else "",
                name,
                str(runs[0].curve[-1][0]),
                f"{_median(runs, lambda run: run.curve[-1][1]) / _median(adam, lambda run: run.curve[-1][1]):.2f}",
                f"{median(losses):.4g}",
                f"{min(losses):.4g} to {max(losses):.4g}",
                "" if runs is adam else f"{sum(mine <= run.loss for mine, run in zip(losses, adam))} of {len(runs)}",
                f"{_median(runs, lambda run: run.test_loss):.4g}",
            ]
            lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


def _median(runs: list[Run], figure: Callable[[Run], float]) -> float:
    return median(map(figure, runs))


def chart(results: Results, path: Path, columns: int = 4) -> None:
    """The deciding loss against time for the first seed, with one panel for each problem."""
    columns = min(columns, len(results))
    rows = -(-len(results) // columns)
    figure = Figure(figsize=(max(2.8 * columns, 6), 2.3 * rows + 0.5), layout="constrained")
    names = [name for name in (*PEERS, *OURS) if "-lr" not in name]
    colours, lines = dict(zip(names, ["k", "C0", "C9", "C3", "C1", "C2", "C4", "C5"])), {}
    for index, (problem, optimizers) in enumerate(results.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        for label, (run, *_) in optimizers.items():
            if (name := label.split(",")[0]) in colours:
                _, seconds, losses = zip(*run.curve)
                (lines[name],) = axes.semilogy(seconds, losses, colours[name], linewidth=2 if name == "KFAC" else 1)
        adam = next(iter(optimizers.values()))[0]
        axes.axhline(adam.loss, color="grey", linestyle=":")
        axes.set(title=problem, xlabel="seconds", ylabel="loss" if index % columns == 0 else "", xlim=0)
        axes.set_ylim(top=1.1 * adam.curve[0][2])
        axes.tick_params(which="both", labelsize=7)
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines), frameon=False, fontsize=9)
    figure.savefig(path, dpi=90)
