"""Proximal policy optimization on a toy environment, in plain PyTorch. The agent has methods and no `forward`."""

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

UPDATES, HORIZON, ENVS = 2, 4, 4


def layer(inputs, outputs, gain=2**0.5):
    linear = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(linear.weight, gain)
    nn.init.constant_(linear.bias, 0.0)
    return linear


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.critic = nn.Sequential(layer(4, 16), nn.Tanh(), layer(16, 1, 1.0))
        self.actor = nn.Sequential(layer(4, 16), nn.Tanh(), layer(16, 3, 0.01))

    def get_value(self, x):
        return self.critic(x)

    def get_action_and_value(self, x, action=None):
        policy = Categorical(logits=self.actor(x))
        if action is None:
            action = policy.sample()
        return action, policy.log_prob(action), policy.entropy(), self.critic(x)


def play(state, action):
    reward = (action == state[:, :3].argmax(1)).astype(np.float32)
    return np.roll(state, 1, axis=1) * 0.9 + 0.1 * action[:, None], reward


def main(seed, path):
    torch.manual_seed(0)
    agent = Agent()
    optimizer = torch.optim.Adam(agent.parameters(), lr=1e-2, eps=1e-5)
    torch.manual_seed(seed)
    generator = np.random.default_rng(seed)
    state = generator.normal(size=(ENVS, 4))
    observations = torch.zeros(HORIZON, ENVS, 4)
    actions, logprobs, rewards, values, advantages = (torch.zeros(HORIZON, ENVS) for _ in range(5))
    log = []
    for update in range(UPDATES):
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - update / UPDATES)
        for t in range(HORIZON):
            observations[t] = torch.Tensor(state)
            with torch.no_grad():
                action, logprobs[t], _, value = agent.get_action_and_value(observations[t])
                values[t] = value.flatten()
            actions[t] = action
            state, reward = play(state, action.cpu().numpy())
            rewards[t] = torch.tensor(reward)
        with torch.no_grad():
            following, last = agent.get_value(torch.Tensor(state)).reshape(-1), 0
            for t in reversed(range(HORIZON)):
                advantages[t] = last = rewards[t] + 0.99 * following - values[t] + 0.99 * 0.95 * last
                following = values[t]
            returns = (advantages + values).reshape(-1)

        for epoch in range(3):
            for rows in generator.permutation(HORIZON * ENVS).reshape(2, -1):
                x, taken = observations.reshape(-1, 4)[rows], actions.reshape(-1).long()[rows]
                _, logprob, entropy, value = agent.get_action_and_value(x, taken)
                logratio = logprob - logprobs.reshape(-1)[rows]
                ratio = logratio.exp()
                advantage = advantages.reshape(-1)[rows]
                advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
                policy_loss = torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)).mean()
                loss = policy_loss - 0.01 * entropy.mean() + 0.25 * ((value.view(-1) - returns[rows]) ** 2).mean()
                optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
                optimizer.step()
                log += [epoch, loss.item()]
            with torch.no_grad():
                kl = ((ratio - 1) - logratio).mean()
            if kl > 0.001:
                break
    torch.save({"agent": agent.state_dict(), "optimizer": optimizer.state_dict()["state"], "log": log}, path)
