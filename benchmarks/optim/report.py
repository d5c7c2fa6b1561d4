"""The table and the chart of the races."""

from __future__ import annotations

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.optim.race import RIVALS, Run

Results = dict[str, dict[str, list[Run]]]


def table(results: Results) -> str:
    """Medians over the seeds, at each run's lowest training loss."""
    lines = [
        "| Problem | Optimizer | Seeds at target | Steps | Seconds | Steps / Adam's | Time / Adam's "
        "| Training loss | Test loss | Test accuracy |",
        "|---|---|" + "--:|" * 8,
    ]
    for problem, optimizers in results.items():
        adam = next(iter(optimizers.values()))
        for name, runs in optimizers.items():
            pairs = [(run.best, reference.best) for run, reference in zip(runs, adam)]
            reached = [mine.loss <= theirs.loss for mine, theirs in pairs]
            cells = [
                problem if runs is adam else "",
                name,
                f"{sum(reached)} of {len(runs)}",
                f"{median(run.best.step for run in runs):.0f}",
                f"{median(run.best.seconds for run in runs):.1f}",
                _ratio([mine.step / max(theirs.step, 1) for mine, theirs in pairs], reached),
                _ratio([mine.seconds / max(theirs.seconds, 1e-9) for mine, theirs in pairs], reached),
                f"{median(run.best.loss for run in runs):.4g}",
                f"{median(run.test_loss for run in runs):.4g}",
                "" if runs[0].test_accuracy is None else f"{median(run.test_accuracy for run in runs):.1%}",
            ]
            lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)


def _ratio(values: list[float], reached: list[bool]) -> str:
    """A run that missed the target counts as endless."""
    middle = median(value if hit else float("inf") for value, hit in zip(values, reached))
    return "missed" if middle == float("inf") else f"{middle:.2f}"


def chart(results: Results, path: Path) -> None:
    """Training loss against time for the first seed, with one panel for each problem."""
    figure = Figure(figsize=(max(3.0 * len(results), 6), 3.2), layout="constrained")
    colours, lines = {name: f"C{index}" for index, name in enumerate(RIVALS)}, {}
    for axes, (problem, optimizers) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items()):
        for name, (run, *_) in optimizers.items():
            _, seconds, losses = zip(*run.curve)
            width = 2.0 if name == "KFAC" else 1.0
            (lines[name.split(",")[0]],) = axes.semilogy(seconds, losses, color=colours.get(name, "k"), linewidth=width)
        adam = next(iter(optimizers.values()))[0]
        axes.axhline(adam.best.loss, color="grey", linestyle=":")
        axes.set(title=problem, xlabel="seconds", xlim=0)
        axes.set_ylim(top=1.1 * adam.curve[0].loss)
        axes.tick_params(which="both", labelsize=8)
    figure.axes[0].set_ylabel("training loss")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=len(lines), frameon=False, fontsize=9)
    figure.savefig(path, dpi=110)
