"""Keras's initializers that torch lacks. The writer copies those that a model needs."""

from torch import nn


def fan_in(weight):
    return weight[0].numel()


def fan_out(weight):
    return weight[:, 0].numel()


def fan_avg(weight):
    return (weight[0].numel() + weight[:, 0].numel()) / 2


def fill_uniform(weight, variance):
    limit = (3 * variance) ** 0.5
    nn.init.uniform_(weight, -limit, limit)


def fill_truncated_normal(weight, variance):
    """Keras cuts a normal distribution at two deviations, and widens it to make up for that."""
    std = variance**0.5 / 0.8796257
    nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)
