"""TorchRL's loss for each algorithm, on plain torch copies of our networks: the tests' oracle."""

import torch
from gymnasium.spaces import Discrete
from tensordict import TensorDict
from tensordict.nn import InteractionType, TensorDictModule
from torch import nn
from torchrl import objectives
from torchrl.data import Bounded, Categorical
from torchrl.modules import IndependentNormal, ProbabilisticActor, QValueActor, TanhNormal, ValueOperator

from runner.algorithms.blocks.on_policy import Experience

ACTIVATIONS = {"tanh": nn.Tanh, "relu": nn.ReLU, "elu": nn.ELU, "gelu": nn.GELU, "silu": nn.SiLU}


def plain(mlp, member=None):
    """An `nn.Sequential` with the weights of one of our MLPs, or of one member of an ensemble."""
    tensors = [tensor.detach() if member is None else tensor.detach()[member] for tensor in mlp.parameters()]
    layers = []
    for weight, bias in zip(tensors[::2], tensors[1::2], strict=True):
        with torch.random.fork_rng():
            linear = nn.Linear(weight.shape[1], weight.shape[0])
        linear.load_state_dict({"weight": weight, "bias": bias})
        layers += [linear, ACTIVATIONS[mlp.activation]()]
    return nn.Sequential(*layers[:-1])


class Q(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, observation, action):
        return self.net(torch.cat([observation, action], -1))


class MeanAndStd(nn.Module):
    """With `log_std`, the net gives only the mean."""

    def __init__(self, net, log_std=None):
        super().__init__()
        self.net, self.log_std = net, None if log_std is None else nn.Parameter(log_std.detach().clone())

    def forward(self, observation):
        output = self.net(observation)
        if self.log_std is not None:
            return output, self.log_std.exp().expand_as(output)
        mean, log_std = output.chunk(2, -1)
        return mean, log_std.clamp(-20, 2).exp()


def stochastic_actor(net, distribution, keys=("loc", "scale")):
    return ProbabilisticActor(
        TensorDictModule(net, ["observation"], list(keys)),
        in_keys=list(keys),
        distribution_class=distribution,
        return_log_prob=True,
        default_interaction_type=InteractionType.RANDOM,
    )


def q_networks(critics):
    members = range(len(critics.mlp.linears[0].weight))
    return [ValueOperator(Q(plain(critics.mlp, m)), ["observation", "action"]) for m in members]


def on_policy_twin(name, ours):
    settings, policy = ours.settings, ours.policy
    if isinstance(ours.setup.action_space, Discrete):
        actor = stochastic_actor(plain(policy.actor), torch.distributions.Categorical, ["logits"])
    else:
        actor = stochastic_actor(
            MeanAndStd(plain(policy.actor), policy.distribution.log_std), IndependentNormal
        )
    networks = actor, ValueOperator(plain(ours.critic))
    if name == "reinforce":
        return objectives.ReinforceLoss(*networks, loss_critic_type="l2")
    options = {
        "loss_critic_type": "l2",
        "critic_coeff": settings.value_coef,
        "entropy_coeff": settings.entropy_coef,
        "entropy_bonus": settings.entropy_coef > 0,
    }
    if name == "a2c":
        return objectives.A2CLoss(*networks, **options)
    return objectives.ClipPPOLoss(*networks, clip_epsilon=settings.clip, **options)


def off_policy_twin(name, ours):
    settings, space = ours.settings, ours.setup.action_space
    if name == "dqn":
        network = QValueActor(plain(ours.policy.q.tower.mlp), spec=Categorical(int(space.n)))
        return objectives.DQNLoss(
            network, loss_function="smooth_l1", double_dqn=settings.double, action_space="categorical"
        )
    net, spec = plain(ours.policy.actor.mlp), Bounded(-1.0, 1.0, space.shape)
    if name in ("ddpg", "td3", "iql"):
        net.append(nn.Tanh())
    if name == "ddpg":
        actor = TensorDictModule(net, ["observation"], ["action"])
        return objectives.DDPGLoss(actor, q_networks(ours.critic)[0], delay_actor=True)
    critics = q_networks(ours.critics)
    if name == "td3":
        actor = TensorDictModule(net, ["observation"], ["action"])
        noise = {"policy_noise": settings.target_noise, "noise_clip": settings.target_noise_clip}
        return objectives.TD3Loss(actor, critics, action_spec=spec, loss_function="l2", **noise)
    if name == "iql":
        actor = stochastic_actor(MeanAndStd(net, ours.gaussian.log_std), IndependentNormal)
        options = {"temperature": settings.inverse_temperature, "expectile": settings.expectile}
        value = ValueOperator(plain(ours.value.mlp))
        return objectives.IQLLoss(actor, critics, value, loss_function="l2", **options)
    actor = stochastic_actor(MeanAndStd(net), TanhNormal)
    options = {"action_spec": spec, "loss_function": "l2", "alpha_init": settings.initial_alpha}
    if name == "redq":
        return objectives.REDQLoss(actor, critics, num_qvalue_nets=len(critics), **options)
    if name == "cql":
        return objectives.CQLLoss(actor, critics, num_random=settings.sampled_actions, **options)
    return objectives.SACLoss(actor, critics, **options)


def twin(name, ours):
    if ours.replay is None:
        return on_policy_twin(name, ours)
    loss = off_policy_twin(name, ours)
    loss.make_value_estimator(gamma=ours.settings.gamma)
    loss.updater = objectives.SoftUpdate(loss, tau=min(ours.settings.tau, 0.999))
    return loss


def as_tensordict(batch):
    if isinstance(batch, Experience):
        return TensorDict(
            observation=batch.observation,
            action=batch.sample,
            action_log_prob=batch.log_prob,
            advantage=batch.advantage[:, None],
            value_target=batch.value_target[:, None],
            batch_size=[len(batch.sample)],
        )
    ended = (batch.discount == 0)[:, None]
    after = {"observation": batch.next_observation, "reward": batch.reward[:, None]}
    return TensorDict(
        observation=batch.observation,
        action=batch.action if batch.action.is_floating_point() else batch.action[:, 0],
        next={**after, "done": ended, "terminated": ended},
        batch_size=[len(batch.action)],
    )
