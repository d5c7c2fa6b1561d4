"""The table of the races."""

from __future__ import annotations

from statistics import median

from benchmarks.optim.race import Run

Results = dict[str, dict[str, list[Run]]]


def table(results: Results) -> str:
    """Medians over the seeds. A seed counts as ahead if it ends at or below AdamW's loss on the same seed."""
    lines = [
        "| Problem | Optimizer | Steps | Time / AdamW's | Final loss | Its range | Seeds ahead | Test loss "
        "| After `update_bn` |",
        "|---|---|" + "--:|" * 7,
    ]
    for problem, optimizers in results.items():
        adam = next(iter(optimizers.values()))
        for name, runs in optimizers.items():
            losses = [run.loss for run in runs]
            cells = [
                problem if runs is adam else "",
                name,
                str(runs[0].steps),
                f"{median(run.seconds for run in runs) / median(run.seconds for run in adam):.2f}",
                f"{median(losses):.4g}",
                f"{min(losses):.4g} to {max(losses):.4g}",
                "" if runs is adam else f"{sum(mine <= run.loss for mine, run in zip(losses, adam))} of {len(runs)}",
                f"{median(run.test_loss for run in runs):.4g}",
                "" if runs[0].refreshed_loss is None else f"{median(run.refreshed_loss for run in runs):.4g}",
            ]
            lines.append("| " + " | ".join(cells) + " |")
    return "\n".join(lines)
