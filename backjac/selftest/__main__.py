"""Prints the errors and the costs, as a summary for a bug report. The exit status is 1 if a check fails."""

from __future__ import annotations

import argparse
import platform
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

import backjac
from backjac.selftest.problems import MODELS, Problem, problem
from backjac.selftest.quantities import QUANTITIES, definitions, gradient

DTYPES = "float64", "float32", "bfloat16", "float16"
COLUMNS = "gradient", *QUANTITIES
SLACK = 20  #: a quantity may be so many times as far from float64 as the plain gradient is, or as one rounding


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m backjac.selftest", description=__doc__)
    parser.add_argument("--device", type=torch.device, default=torch.accelerator.current_accelerator(True) or "cpu")
    parser.add_argument("--dtype", choices=DTYPES, nargs="+", default=DTYPES)
    parser.add_argument("--no-cost", action="store_true", help="only check the results")
    options = parser.parse_args(arguments)
    device, failures = options.device, list[str]()
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    print(f"backjac {backjac.__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    print(f"{platform.platform()}, {device} ({hardware})")
    print("\nErrors against plain autograd in float64")
    _print_row("", COLUMNS)
    for dtype in options.dtype:
        for name in MODELS:
            label = f"{name}, {dtype}"
            _print_row(label, list(_errors(problem(name, 16, 5), device, getattr(torch, dtype), label, failures)))
    if not (failures or options.no_cost):
        print("\nTime in plain gradients, in float32. An operator's includes building it")
        _print_row("", COLUMNS)
        for name in MODELS:
            _print_row(name, list(_costs(problem(name, 64, 32), device)))
    print("", *failures, f"{len(failures)} checks FAILED." if failures else "All checks passed.", sep="\n")
    return int(bool(failures))


def _errors(given: Problem, device: torch.device, dtype: torch.dtype, label: str, failures: list[str]) -> Iterator[str]:
    """One cell for the plain gradient, and one for each quantity. What fails is added to ``failures``."""
    expected = definitions(given.to("cpu", dtype).to("cpu", torch.float64))
    try:
        plain = _error(gradient(given.to(device, dtype)), expected["gradient"])
    except (RuntimeError, TypeError) as error:
        yield f"not run by PyTorch itself: {str(error).splitlines()[0]}"
        return
    yield f"{plain:.0e}"
    for name, quantity in QUANTITIES.items():
        try:
            found = _error(quantity(_extended(given.to(device, dtype))), expected[name])
        except Exception:  # noqa: BLE001  it is reported, and the other checks go on
            failures.append(f"{name} of {label}:\n{traceback.format_exc(limit=-3)}")
            yield "RAISED"
            continue
        is_right = found <= (tolerance := SLACK * max(plain, torch.finfo(dtype).eps))
        if not is_right:
            failures.append(f"{name} of {label} has an error of {found:.1e}, where {tolerance:.1e} is rounding.")
        yield f"{found:.0e}" if is_right else "WRONG"


def _extended(given: Problem) -> Problem:
    return given._replace(model=backjac.extend(given.model))


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found.detach().cpu().double() - expected).norm() / expected.norm())


def _costs(given: Problem, device: torch.device) -> Iterator[str]:
    given = given.to(device, torch.float32)
    plain = _seconds(gradient, given)
    yield f"{1000 * plain:.2f} ms"
    given = _extended(given)
    yield from (f"{_seconds(quantity, given) / plain:.1f}" for quantity in QUANTITIES.values())


def _seconds(function: Callable[[Problem], Tensor], given: Problem) -> float:
    timer = Timer("run()", globals={"run": lambda: function(given)}, num_threads=torch.get_num_threads())
    return float(timer.blocked_autorange(min_run_time=0.3).median)


def _print_row(label: str, cells: Sequence[str]) -> None:
    aligned = (cell.rjust(max(len(column), 6) + 2) for cell, column in zip(cells, COLUMNS))
    print(label.ljust(22) + "".join(aligned), flush=True)


if __name__ == "__main__":
    sys.exit(main())
