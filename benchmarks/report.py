"""Markdown tables, the hardware line, JSON and the chart."""

import json
import platform
from importlib import metadata
from pathlib import Path

import torch

PACKAGES = {"torch", "backpack-for-pytorch", "opacus", "curvlinops-for-pytorch"}


def hardware(device):
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        cpuinfo = Path("/proc/cpuinfo")
        lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
        names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
        processor = names[0] if names else platform.machine()
        name = f"{processor} ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
    versions = sorted({f"{each.name} {each.version}" for each in metadata.distributions() if each.name in PACKAGES})
    return f"{name}; {platform.system()}; float32; {', '.join(versions)}"


def print_row(*cells):
    print("| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |", flush=True)


def print_header(*titles):
    print()
    print_row(*titles)
    print("|" + "---|" * len(titles))


def figure(value):
    """Three significant digits, without an exponent."""
    return "-" if value is None else f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"


def verdict(met):
    return {True: "yes", False: "**no**", None: "-"}[met]


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1) + "\n")
    print(f"\nWrote {path}")


def draw_chart(path, rows, caption):
    """One line per row, on a logarithmic axis of plain gradients: backjac's cost and that of the fastest peer."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullLocator

    ours, theirs, faint = "#1f6fb4", "#d9822b", "#666666"
    tasks = list(dict.fromkeys(row["task"] for row in rows))
    heights = [index + 0.6 * tasks.index(row["task"]) for index, row in enumerate(rows)]
    chart = Figure(figsize=(9, 1.8 + 0.24 * heights[-1]), layout="constrained")
    axes = chart.subplots()
    for height, row in zip(heights, rows):
        axes.plot([row["cost"], row["peer_cost"]], [height, height], color="#c8c8c8", zorder=1)
        label, end = f"{figure(row['speedup'])}×  {row['peer']}", (max(row["cost"], row["peer_cost"]), height)
        axes.annotate(label, end, (7, 0), textcoords="offset points", va="center", fontsize=8, color=faint)
    axes.scatter([row["peer_cost"] for row in rows], heights, color=theirs, marker="s", s=26, label="fastest peer")
    axes.scatter([row["cost"] for row in rows], heights, color=ours, s=30, label="backjac")
    costs = [row[key] for row in rows for key in ("cost", "peer_cost")]
    axes.set(xscale="log", xlim=(0.8 * min(1, *costs), 4 * max(costs)), ylim=(heights[-1] + 1, -1))
    axes.set_xlabel("Time in plain gradients; less is better")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_locator=NullLocator())
    axes.set_yticks(heights, [f"{row['task']}, {row['workload']}" for row in rows], fontsize=9)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="x", color="#eeeeee")
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.legend(loc="upper right", frameon=False)
    chart.suptitle("backjac's speed-up over the fastest peer")
    chart.supxlabel(caption, fontsize=7, color=faint)
    chart.savefig(path, dpi=130)
    print(f"Wrote {path}")
