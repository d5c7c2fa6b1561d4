"""Steer a point mass to the origin with a natural policy gradient (Kakade, 2001).

The loss of a policy gradient is no likelihood, so its Hessian says little. With ``likelihood=``, the curvature is the
Fisher matrix of the policy, and each step changes the policy by a set KL divergence. The plain gradient, with steps of
the same divergence, is run beside it.
"""

import argparse

import torch
from torch import nn
from torch.distributions import Independent, Normal
from tqdm import trange

from backjac.operators import Kronecker

HORIZON, EPISODES, STEP_KL, DAMPING = 20, 64, 0.02, 0.01


class Policy(nn.Module):
    """From position and velocity to a distribution of forces, whose spread all states share."""

    def __init__(self):
        super().__init__()
        self.mean = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2))
        self.log_std = nn.Parameter(torch.zeros(2))

    def forward(self, state):
        return Independent(Normal(self.mean(state), self.log_std.exp()), 1)


@torch.no_grad()
def rollouts(policy):
    """States, actions and advantages, with one row for each step of each episode, and the mean cost of an episode."""
    position, velocity, steps = 2 * torch.randn(EPISODES // 8, 2).repeat(8, 1), torch.zeros(EPISODES, 2), []
    for _ in range(HORIZON):
        state = torch.cat([position, velocity], 1)
        action = policy(state).sample()
        velocity = 0.8 * velocity + 0.3 * action.clamp(-3, 3)
        position = position + 0.3 * velocity
        steps.append((state, action, position.norm(dim=1) + 0.01 * action.square().sum(1)))
    states, actions, costs = map(torch.stack, zip(*steps))
    returns = -costs.flip(0).cumsum(0).flip(0).view(HORIZON, 8, -1)
    advantages = returns - returns.mean(1, keepdim=True)  # the baseline: episodes with the same start
    return states.flatten(0, 1), actions.flatten(0, 1), advantages.flatten() / advantages.std(), costs.sum(0).mean()


def surrogate(distribution, targets):
    actions, advantages = targets
    return -(advantages * distribution.log_prob(actions)).mean()


def train(natural, updates):
    torch.manual_seed(0)
    policy, costs = Policy(), []
    for _ in trange(updates, desc="natural" if natural else "plain"):
        states, actions, advantages, cost = rollouts(policy)
        costs.append(float(cost))
        data = states, (actions, advantages)
        fisher = Kronecker(policy, surrogate, data, likelihood=lambda distribution: distribution, reduction="mean")
        gradient = torch.autograd.grad(surrogate(policy(states), data[1]), list(policy.parameters()))
        direction = fisher.solve(gradient, DAMPING) if natural else gradient
        divergence = sum((d * product).sum() for d, product in zip(direction, fisher @ direction)) / 2
        with torch.no_grad():
            for parameter, d in zip(policy.parameters(), direction):
                parameter -= (STEP_KL / divergence).sqrt() * d
    return costs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="make only a few updates")
    updates = 20 if parser.parse_args().quick else 100
    for name, costs in {"plain": train(False, updates), "natural": train(True, updates)}.items():
        first, last = sum(costs[:3]) / 3, sum(costs[-5:]) / 5
        print(f"{name:>8} gradient: the cost of an episode went from {first:.1f} to {last:.1f}")


if __name__ == "__main__":
    main()
