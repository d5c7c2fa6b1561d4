"""Compare backjac's optimizers with AdamW, Muon and SOAP. Prints Markdown tables."""

import argparse
import importlib
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks.optim import pretrained, problems, race, report

NETWORKS = [*problems.HELD_OUT, "fashion", *problems.TUNING]
FINE_TUNING = {**pretrained.HELD_OUT, **pretrained.TUNING}  # only if asked for, as each takes minutes
MODULES = ["nist", "poisson", "roofline"]
RIVALS = [*race.OURS, *race.PEERS]
RATES = ["KFAC", "KFAC-lr/3", "KFAC-lr*3"]  # the rivals in fine-tuning


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=[*NETWORKS, *FINE_TUNING, *MODULES], help="one or more")
    parser.add_argument("--optimizer", action="append", choices=RIVALS, help="race only these against AdamW")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="Fashion-MNIST")
    parser.add_argument("--nist", type=Path, help="the folder of NIST's nonlinear regression problems")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, help="by default 3, and 1 for fine-tuning")
    parser.add_argument("--cpu-time", action="store_true", help="the process's time: for one thread on a busy machine")
    parser.add_argument("--cache", type=Path, help="a folder that keeps each run, so that it is made only once")
    parser.add_argument("--quick", action="store_true", help="a tenth of the steps and one seed, to see that it runs")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for charts")
    args = parser.parse_args()
    chosen = args.only or NETWORKS + MODULES
    for folder in filter(None, (args.out, args.cache)):
        folder.mkdir(parents=True, exist_ok=True)
    torch.set_flush_denormal(True)  # Adam's moments of dead units decay into denormals, which would slow it down
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads\n")

    results, clock = {}, time.process_time if args.cpu_time else time.perf_counter
    makers = {**problems.HELD_OUT, **problems.TUNING, **FINE_TUNING, "fashion": partial(problems.fashion, args.data)}
    for name in (name for name in (*NETWORKS, *FINE_TUNING) if name in chosen):
        if name == "fashion" and not (args.data / "train-images-idx3-ubyte.gz").exists():
            print(f"No Fashion-MNIST in {args.data}. Install Debian's dataset-fashion-mnist, or pass --data.\n")
            continue
        problem = makers[name]()
        problem.steps //= 10 if args.quick else 1
        contest = race.Race(name, problem, args.device, clock, args.cache)
        rivals, seeds = (RATES, 1) if name in FINE_TUNING else (RIVALS, 3)
        results[name] = contest.compare(args.optimizer or rivals, 1 if args.quick else args.seeds or seeds)
    if results:
        print(report.table(results), end="\n\n")
    for name in (name for name in MODULES if name in chosen):
        importlib.import_module(f"benchmarks.optim.{name}").main(args)


main()
