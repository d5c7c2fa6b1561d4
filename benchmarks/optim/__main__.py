"""Compare backjac's optimizers with Adam, Muon and L-BFGS. Prints Markdown tables and saves a chart."""

import argparse
import importlib
from pathlib import Path

import torch

from benchmarks.optim import problems, race, report

NETWORKS = ["fashion", "autoencoder", "cnn", "transformer"]
LEAST_SQUARES = ["nist", "poisson"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=NETWORKS + LEAST_SQUARES, help="may be given several times")
    parser.add_argument("--optimizer", action="append", choices=race.RIVALS, help="race only these against Adam")
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="Fashion-MNIST")
    parser.add_argument("--nist", type=Path, help="the folder of NIST's nonlinear regression problems")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="a tenth of the steps and one seed, to see that it runs")
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for charts")
    args = parser.parse_args()
    chosen = args.only or NETWORKS + LEAST_SQUARES
    args.out.mkdir(parents=True, exist_ok=True)
    torch.set_flush_denormal(True)  # Adam's moments of dead units decay into denormals, which would slow it down
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads\n")

    results = {}
    for name in (name for name in NETWORKS if name in chosen):
        if name == "fashion" and not (args.data / "train-images-idx3-ubyte.gz").exists():
            print(f"No Fashion-MNIST in {args.data}. Install Debian's dataset-fashion-mnist, or pass --data.\n")
            continue
        problem = problems.fashion(args.data) if name == "fashion" else getattr(problems, name)()
        problem.steps //= 10 if args.quick else 1
        seeds = 1 if args.quick else args.seeds
        rivals = args.optimizer or (["KFAC", "EKFAC", "Muon"] if name == "fashion" else list(race.RIVALS))
        results[name] = race.compare(name, problem, rivals, seeds, args.device)
    if results:
        print(report.table(results))
        report.chart(results, args.out / "optimizers.png")
        print(f"\nSaved {args.out / 'optimizers.png'}\n")
    for name in (name for name in LEAST_SQUARES if name in chosen):
        importlib.import_module(f"benchmarks.optim.{name}").main(args)


main()
