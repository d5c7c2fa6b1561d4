"""Influence scores and their index, beside kronfluence and bergson: speed, and linear datamodeling scores."""

import argparse
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.attribution import index, language, quality, speed

SECTIONS = {"speed": speed.measure, "index": index.measure, "quality": quality.measure, "language": language.measure}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--section", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--workload", nargs="+", choices=speed.WORKLOADS, default=list(speed.WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3, help="timed rounds")
    parser.add_argument("--solved", type=int, default=0, help="queries that get a whole GGN solve, of minutes each")
    parser.add_argument("--cpu-time", action="store_true", help="count the process's CPU time: for a busy machine")
    parser.add_argument("--out", type=Path, default="out")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1.")

    hardware = report.hardware(torch.device("cpu"))
    print(hardware)
    results = {section: SECTIONS[section](args) for section in args.section}
    is_whole = (args.section, args.workload) == (list(SECTIONS), list(speed.WORKLOADS))
    name = "attribution.json" if is_whole else "attribution-partial.json"
    report.save(args.out / name, {"hardware": hardware, **results})


if __name__ == "__main__":
    main()
