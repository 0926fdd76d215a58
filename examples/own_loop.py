"""The collectors in a training loop of your own: REINFORCE on CartPole, with two worker processes."""

import torch
from torch import nn
from torch.distributions import Categorical

from collectors import MultiSyncCollector, split_trajectories


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))

    def forward(self, observation):
        return Categorical(logits=self.logits(observation)).sample()


torch.manual_seed(0)
torch.set_num_threads(1)
policy = Policy()
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)
sizes = {"num_workers": 2, "num_envs": 16, "frames_per_batch": 3200, "total_frames": 96_000}

with MultiSyncCollector("CartPole-v1", policy, reset_at_each_iter=True, seed=0, **sizes) as collector:
    for batch in collector:  # [envs, time]
        episodes = split_trajectories(batch)  # [episodes, longest], padded with zeros
        real, rewards = episodes["collector", "mask"], episodes["next", "reward"][..., 0]
        to_go = rewards.flip(1).cumsum(1).flip(1)[real]
        steps = episodes[real]
        log_prob = Categorical(logits=policy.logits(steps["observation"])).log_prob(steps["action"])
        loss = -(log_prob * (to_go - to_go.mean()) / to_go.std()).mean()

        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        collector.update_policy_weights_()

print("return:", rewards.sum(1).mean().item())
