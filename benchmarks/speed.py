"""backjac's speed beside that of its peers: ``python -m benchmarks.speed``.

The contestants of a cell take turns in one process, each on its own copy of the model. Times are medians, include the
forward pass (a repeated GGN product aside), and count only once the result has passed its check. Costs are in plain
gradients, which are timed in the same turns. A cell has two goals: a speed-up over the fastest peer, and a budget in
plain gradients (see targets.py).
"""

import argparse
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks import report
from benchmarks.contest import Entry, Outcome, compare, race, reason, silence_peers
from benchmarks.contestants import plain
from benchmarks.report import figure, verdict
from benchmarks.targets import CELLS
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
    if args.no_peers:
        entries, outcomes = {OURS: Entry(task.ours, problem)}, {OURS: Outcome()}
    else:
        entries, outcomes = check(task, problem, rivals)
    entries[GRADIENT], outcomes[GRADIENT] = Entry(plain.gradient, problem), Outcome()
    for entry in entries.values() if args.no_peers or args.device.type != "cpu" else [entries[GRADIENT]]:
        entry.seconds()  # the check has warmed up the others, but on a GPU with other kernels
    for name, seconds in race(entries, args.repeats or cell.repeats, rivals).items():
        outcomes[name].seconds = seconds

    costs = {name: outcomes[name].seconds / outcomes[GRADIENT].seconds for name in entries}
    cost, peer = costs.get(OURS), min(costs.keys() & peers.keys(), key=costs.get, default=None)
    speedup = costs[peer] / cost if peer and cost else None
    return {
        "task": cell.task,
        "workload": cell.workload,
        "cost": cost,
        "peer": peer,
        "peer_cost": costs.get(peer),
        "speedup": speedup,
        "target": cell.speedup,
        "met": speedup >= cell.speedup if speedup and cell.speedup else None,
        "budget": cell.budget,
        "within_budget": cost <= cell.budget if cost and cell.budget else None,
        "note": cell.note,
        "contestants": {name: asdict(outcome) | {"cost": costs.get(name)} for name, outcome in outcomes.items()},
    }


def print_result(row):
    peer = f"{row['peer']} ({figure(row['peer_cost'])})" if row["peer"] else "-"
    cost = row["contestants"][OURS]["failure"] or figure(row["cost"])
    gradient = figure(1000 * row["contestants"][GRADIENT]["seconds"])
    budget = figure(row["budget"]), verdict(row["within_budget"])
    target = figure(row["speedup"]), figure(row["target"]), verdict(row["met"])
    report.print_row(row["task"], row["workload"], gradient, cost, *budget, peer, *target)


def print_others(rows):
    report.print_header("Task", "Workload", "Peer or baseline", "Cost, gradients", "backjac's speed-up")
    for row in rows:
        for name, outcome in row["contestants"].items():
            if name not in (OURS, GRADIENT):
                speedup = outcome["cost"] / row["cost"] if outcome["cost"] and row["cost"] else None
                cost = outcome["failure"] or figure(outcome["cost"])
                report.print_row(row["task"], row["workload"], name, cost, figure(speedup))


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
        parser.error("None of these tasks is measured on these workloads; benchmarks/targets.py lists the pairs.")
    silence_peers()

    hardware, rows = report.hardware(args.device), []
    print(hardware)
    ours = "Gradient, ms", "backjac, gradients", "Budget", "Within"
    report.print_header("Task", "Workload", *ours, "Fastest peer (gradients)", "Speed-up", "Target", "Met")
    for cell in cells:
        rows.append(measure(cell, args))
        print_result(rows[-1])
    if not args.no_peers:
        print("", *(f"- {cell.task}, {cell.workload}: {cell.note}" for cell in cells if cell.note), sep="\n")
        print_others(rows)
    name = "speed" if cells == CELLS and not args.no_peers else "speed-partial"
    report.save(args.out / f"{name}.json", {"hardware": hardware, "rows": rows})
    if contested := [row for row in rows if row["speedup"]]:
        report.draw_chart(args.out / f"{name}.png", contested, hardware)
    if any(row["cost"] is None for row in rows):
        raise SystemExit("A result of backjac's failed its check.")


if __name__ == "__main__":
    main()
