"""What backjac costs on six large models, beside Opacus and torch.func.

A pass on a GPU takes about the longer of its time in Python and its work on the device. Both can be had without one:
the section "timing" runs deep but tiny models on the CPU, and "roofline" estimates the work of the real ones. With
``--device cuda``, "timing" runs the real ones, and also gives their memory and how often they wait for the device.
"""

import argparse
import warnings
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.contest import silence_peers
from benchmarks.large import roofline, timing
from benchmarks.large.models import MODELS

SECTIONS = {"timing": timing.measure, "roofline": roofline.measure}
TITLES = {
    "time": "Time, in plain gradients",
    "memory": "Peak memory, in plain gradients",
    "synchronisations": "Waits for the device",
    "error": "Relative error against autograd",
    "GGN": "A repeated `GGN @ v`",
    "work": "Estimated work on an H100, in plain gradients",
    "estimated memory": "Estimated peak memory, in plain gradients",
    "kernels": "Kernels",
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--section", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--row", nargs="+", choices=timing.ROWS, default=timing.ROWS)
    parser.add_argument("--repeats", type=int, default=15, help="timed rounds")
    parser.add_argument("--cpu-time", action="store_true", help="count the process's CPU time: for a busy machine")
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="list the roofline's N dearest operations")
    parser.add_argument("--out", type=Path, default="out")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1.")
    silence_peers()
    warnings.filterwarnings("ignore", "Full backward hook")  # Opacus's
    if args.device.type == "cuda" and args.device.index is not None:
        torch.cuda.set_device(args.device)

    hardware = report.hardware(args.device).replace("; float32", "")
    print(hardware)
    results = {}
    for section in args.section:
        tables = defaultdict(lambda: defaultdict(dict))
        for model in args.model:
            for found in SECTIONS[section](model, args):
                for table, rows in found.items():
                    for row, value in rows.items():
                        tables[TITLES[table]][row][model] = value
        for title, rows in tables.items():
            report.print_header(title, *args.model)
            for row, values in rows.items():
                cells = (values.get(model) for model in args.model)
                report.print_row(row, *(cell if isinstance(cell, int | str) else report.figure(cell) for cell in cells))
        results |= tables
    is_whole = (args.section, args.model, args.row) == (list(SECTIONS), list(MODELS), timing.ROWS)
    report.save(args.out / ("large.json" if is_whole else "large-partial.json"), {"hardware": hardware, **results})


if __name__ == "__main__":
    main()
