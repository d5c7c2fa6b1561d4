"""LevenbergMarquardt and SciPy's trf on the nonlinear regression problems of NIST's Statistical Reference Datasets.

The 27 ``.dat`` files are at https://www.itl.nist.gov/div898/strd/nls/nls_main.shtml. Pass their folder as ``--nist``.
"""

from __future__ import annotations

import argparse
import math
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, atan, cos, exp, sin

from backjac.optim import LevenbergMarquardt

MAX_STEPS = 2000
CERTIFIED_DIGITS = 11


def _rational(b: Tensor, x: Tensor) -> Tensor:
    powers = x[:, None] ** torch.arange(len(b) // 2 + 1, device=x.device)
    return powers @ b[: powers.shape[1]] / (1 + powers[:, 1:] @ b[powers.shape[1] :])


def _gauss(b: Tensor, x: Tensor) -> Tensor:
    return b[0] * exp(-b[1] * x) + b[2] * exp(-(((x - b[3]) / b[4]) ** 2)) + b[5] * exp(-(((x - b[6]) / b[7]) ** 2))


def _enso(b: Tensor, x: Tensor) -> Tensor:
    angles = 2 * math.pi * x[:, None] / torch.stack([b.new_tensor(12.0), b[3], b[6]])
    return b[0] + cos(angles) @ b[1::3] + sin(angles) @ b[2::3]


MODELS: dict[str, Callable[..., Tensor]] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    **dict.fromkeys(["BoxBOD", "Misra1a"], lambda b, x: b[0] * (1 - exp(-b[1] * x))),
    **dict.fromkeys(["Chwirut1", "Chwirut2"], lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x)),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    **dict.fromkeys(["Gauss1", "Gauss2", "Gauss3"], _gauss),
    **dict.fromkeys(["Hahn1", "Kirby2", "Thurber"], _rational),
    **dict.fromkeys(["Lanczos1", "Lanczos2", "Lanczos3"], lambda b, x: exp(-x[:, None] * b[1::2]) @ b[::2]),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x1, x2: b[0] - b[1] * x1 * exp(-b[2] * x2),  # of log y
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - atan(b[2] / (x - b[3])) / math.pi,
}


class Problem(NamedTuple):
    """Two starts ``[2, P]``, the certified parameters ``[P]``, and the data: a row for y and for each predictor."""

    name: str
    starts: Tensor
    certified: Tensor
    data: Tensor

    def residual(self, b: Tensor) -> Tensor:
        y, *predictors = self.data
        return MODELS[self.name](b, *predictors).sub(y.log() if self.name == "Nelson" else y)

    def digits(self, b: Tensor) -> float:
        """The correct digits of the worst parameter."""
        error = float(((b - self.certified) / self.certified).abs().max())
        return min(-math.log10(max(error, 1e-300)), CERTIFIED_DIGITS) if error < 1 else 0.0


def read(path: Path) -> Problem:
    """Raises a ValueError that names the file and the line if it is not in NIST's format."""
    lines = path.read_text(encoding="ascii", errors="replace").splitlines()

    def table(title: str, width: int) -> Tensor:
        span = re.search(rf"{title}\s+\(lines\s+(\d+)\s+to\s+(\d+)\)", "\n".join(lines))
        if not span or not 1 <= int(span[1]) <= int(span[2]) <= len(lines):
            raise ValueError(f"{path}: the header names no lines of '{title}' that the file has. Download it again.")
        rows = []
        for number in range(int(span[1]), int(span[2]) + 1):
            words = lines[number - 1].rpartition("=")[2].split()
            if len(words) != width or not all(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", w) for w in words):
                raise ValueError(f"{path}, line {number}: expected {width} numbers, not {lines[number - 1]!r}.")
            rows.append([float(word) for word in words])
        return torch.tensor(rows, dtype=torch.float64).T

    values = table("Starting Values", 4)
    return Problem(path.stem, values[:2], values[2], table("Data", 3 if path.stem == "Nelson" else 2))


def fit(problem: Problem, start: Tensor) -> tuple[Tensor, int]:
    """The parameters that LevenbergMarquardt finds with its defaults, and its number of Jacobians."""
    b = start.clone().requires_grad_()
    optimizer = LevenbergMarquardt([b])
    for count in range(1, MAX_STEPS + 1):  # noqa: B007
        optimizer.step(lambda: problem.residual(b))
        if optimizer.converged:
            break
    return b.detach(), count


def fit_scipy(problem: Problem, start: Tensor) -> tuple[Tensor, int]:
    """Likewise for trf, with autograd's Jacobian and the tightest tolerances."""
    from scipy.optimize import least_squares

    def residual(b: Any) -> Any:
        return problem.residual(torch.tensor(b)).numpy()

    def jacobian(b: Any) -> Any:
        return torch.func.jacfwd(problem.residual)(torch.tensor(b)).numpy()

    tolerances = dict.fromkeys(["ftol", "xtol", "gtol"], 1e-15)
    with np.errstate(over="ignore"):  # in trials that it rejects
        result = least_squares(residual, start.numpy(), jacobian, method="trf", max_nfev=10 * MAX_STEPS, **tolerances)
    return torch.tensor(result.x), result.njev


def main(args: argparse.Namespace) -> None:
    """Print each fit's digits and steps, and their summary. These small problems always run on the CPU."""
    if args.nist is None:
        print("NIST: skipped. Pass --nist DIR, the folder with the .dat files of its nonlinear regression problems.")
        return
    try:
        problems = [read(Path(args.nist) / f"{name}.dat") for name in sorted(MODELS)[:: 9 if args.quick else 1]]
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot read NIST's problems: {error}") from error
    solvers = {"LevenbergMarquardt": fit, "SciPy trf": fit_scipy}
    results: dict[str, list[tuple[float, int, float]]] = {name: [] for name in solvers}
    print("\n| NIST problem | Start | " + " | ".join(f"{name}: digits (Jacobians)" for name in solvers) + " |")
    print("|---|---|---|---|")
    for problem in problems:
        for number, start in enumerate(problem.starts, 1):
            for name, solver in solvers.items():
                began = time.perf_counter()
                b, count = solver(problem, start)
                results[name].append((problem.digits(b), count, time.perf_counter() - began))
            cells = " | ".join(f"{rows[-1][0]:.1f} ({rows[-1][1]})" for rows in results.values())
            print(f"| {problem.name} | {number} | {cells} |")
    print("\n| Solver | Fits with 4 digits | Mean digits | Fewest digits | Jacobians | Most in one fit | Seconds |")
    print("|---|---|---|---|---|---|---|")
    for name, rows in results.items():
        digits, counts, seconds = zip(*rows)
        print(
            f"| {name} | {sum(each >= 4 for each in digits)} of {len(digits)} | {statistics.mean(digits):.2f} "
            f"| {min(digits):.1f} | {sum(counts)} | {max(counts)} | {sum(seconds):.1f} |"
        )
