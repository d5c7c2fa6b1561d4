"""backjac's speed beside that of its peers: ``python -m benchmarks.speed``.

The contestants of a cell take turns in one process, each on its own copy of the model. Times are medians, include the
forward pass (a repeated GGN product aside), and count only once the result has passed its check. Costs are in plain
gradients, which are timed in the same turns. A cell's speed-up is the least over its peers.

backjac's extensions also fill ``.grad``. Against a peer that does not, backjac may take a way that does not either:
`param_jacobian` for BatchGrad, `Diagonal` for DiagGGNMC, and `Kronecker` for KFAC. The row then says so.
speed.json has every contestant.
"""

import argparse
import math
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.cells import BACKPACK, CELLS
from benchmarks.contest import Entry, Outcome, compare, race, reason, silence_peers
from benchmarks.contestants import plain
from benchmarks.report import figure
from benchmarks.tasks import GRADIENT, OURS, TASKS, WITHOUT_GRAD, WORKLOADS


@torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
def check(task, problem, rivals):
    """Run everyone once, without the rounding of TF32. Returns the entries that passed, and every outcome."""
    entries = {OURS: Entry(task.ours, problem)}
    expected, outcomes = entries[OURS].result(), {OURS: Outcome()}
    if task.judge:
        found, expected = expected, Entry(task.judge, problem.double()).result()
        outcomes[OURS] = compare(found, expected)
        del found
    for name, contestant in rivals.items():
        try:
            entries[name] = Entry(contestant, problem)
            outcomes[name] = compare(entries[name].result(), expected)
        except Exception as exception:  # noqa: BLE001 - the report gives the reason
            outcomes[name] = Outcome(failure=reason(exception))
    if not task.judge:
        differing = [name for name, outcome in outcomes.items() if (outcome.failure or "").startswith("wrong")]
        if differing or all(outcomes[name].failure for name in rivals if name != WITHOUT_GRAD):
            outcomes[OURS].failure = f"unconfirmed: it differs from {differing}" if differing else "unconfirmed"
    return {name: entry for name, entry in entries.items() if not outcomes[name].failure}, outcomes


def measure(cell, args):
    task = TASKS[cell.task]
    problem = task.problem(WORKLOADS[cell.workload], args.device)
    peers = task.peers if args.all_modes else {name: task.peers[name] for name in cell.peers}
    rivals = peers | task.baselines
    ours = {WITHOUT_GRAD: task.without_grad} if any(WITHOUT_GRAD in task.opponents(name) for name in peers) else {}
    if args.no_peers:
        entries, outcomes = {OURS: Entry(task.ours, problem)}, {OURS: Outcome()}
    else:
        entries, outcomes = check(task, problem, rivals | ours)
    entries[GRADIENT], outcomes[GRADIENT] = Entry(plain.gradient, problem), Outcome()
    for entry in entries.values() if args.no_peers or args.device.type != "cpu" else [entries[GRADIENT]]:
        entry.seconds()  # the check has warmed up the others, but on a GPU with other kernels
    for name, seconds in race(entries, args.repeats or cell.repeats, rivals).items():
        outcomes[name].seconds = seconds

    costs = {name: outcomes[name].seconds / outcomes[GRADIENT].seconds for name in entries}
    opponents = {name: min(task.opponents(name), key=lambda each: costs.get(each, math.inf)) for name in peers}
    speedups = {name: costs[name] / costs[own] for name, own in opponents.items() if {name, own} <= costs.keys()}
    peer = min(speedups, key=speedups.get, default=None)
    return {
        "task": cell.task,
        "workload": cell.workload,
        "ours": opponents.get(peer, OURS),
        "cost": costs.get(opponents.get(peer, OURS)),
        "peer": peer,
        "peer_cost": costs.get(peer),
        "speedup": speedups.get(peer),
        "note": cell.note,
        "contestants": {name: asdict(outcome) | {"cost": costs.get(name)} for name, outcome in outcomes.items()},
    }


def backpack_of(row):
    """The outcome of BackPACK's fastest mode, if the cell has one."""
    outcomes = [outcome for name, outcome in row["contestants"].items() if name.startswith(BACKPACK)]
    return min(outcomes, key=lambda outcome: outcome["cost"] or math.inf, default=None)


def print_result(row):
    ours, backpack = row["contestants"][OURS], backpack_of(row)
    costs = ours["failure"] or figure(ours["cost"]), "-" if not backpack else shown(backpack)
    peer = f"{figure(row['peer_cost'])}, {row['peer']}" if row["peer"] else "-"
    if row["ours"] == WITHOUT_GRAD:
        peer += f", against {figure(row['cost'])} without `.grad`"
    report.print_row(row["task"], row["workload"], *costs, peer, figure(row["speedup"]))


def shown(outcome):
    return "cannot" if outcome["failure"] else figure(outcome["cost"])


def print_summary(rows):
    speedups = [row["speedup"] for row in rows]
    pairs = [(row["contestants"][OURS]["cost"], (backpack_of(row) or {}).get("cost")) for row in rows]
    wins = [ours < backpack for ours, backpack in pairs if ours and backpack]
    print(f"\nAhead of every peer in {sum(speedup > 1 for speedup in speedups)} of {len(speedups)} cells,", end=" ")
    print(f"at 0.95 or more in {sum(speedup >= 0.95 for speedup in speedups)},", end=" ")
    print(f"and ahead of BackPACK in {sum(wins)} of the {len(wins)} that it runs.\n")
    for row in rows:
        if row["note"]:
            print(f"- {row['task']}, {row['workload']}: {row['note']}")


def print_baselines(rows):
    report.print_header("Task", "Model", "By hand", "Cost")
    for row in rows:
        for name in TASKS[row["task"]].baselines:
            report.print_row(row["task"], row["workload"], name, shown(row["contestants"][name]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--task", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--repeats", type=int, help="timed rounds; by default what fits a few seconds, and at least 5")
    parser.add_argument("--out", type=Path, default="out")
    field = parser.add_mutually_exclusive_group()
    field.add_argument("--no-peers", action="store_true", help="for tuning: backjac and a plain gradient, unchecked")
    field.add_argument("--all-modes", action="store_true", help="also the peers' uncompetitive modes")
    args = parser.parse_args()
    cells = [cell for cell in CELLS if cell.task in args.task and cell.workload in args.workload]
    if not cells:
        parser.error("None of these tasks is measured on these workloads; benchmarks/cells.py lists the pairs.")
    silence_peers()

    hardware, rows = report.hardware(args.device), []
    print(hardware)
    report.print_header("Task", "Model", "backjac", "BackPACK", "Closest peer", "Speed-up")
    for cell in cells:
        rows.append(measure(cell, args))
        print_result(rows[-1])
    name = "speed" if cells == CELLS and not args.no_peers else "speed-partial"
    report.save(args.out / f"{name}.json", {"hardware": hardware, "rows": rows})
    if contested := [row for row in rows if row["speedup"]]:
        print_summary(contested)
        print_baselines(contested)
        report.draw_chart(args.out / f"{name}.png", contested, hardware)
    if any(row["contestants"].get(name, {}).get("failure") for row in rows for name in (OURS, WITHOUT_GRAD)):
        raise SystemExit("A result of backjac's failed its check.")


if __name__ == "__main__":
    main()
