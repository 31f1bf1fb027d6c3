"""Keras's losses that torch lacks, without their reduction. The writer copies those that a model needs."""

import torch
import torch.nn.functional as F


def clipped_binary_crossentropy(probabilities, labels, epsilon=0.0):
    probabilities = probabilities.clamp(1e-7, 1 - 1e-7)
    return -labels * (probabilities + epsilon).log() - (1 - labels) * (1 - probabilities + epsilon).log()


def clipped_categorical_crossentropy(probabilities, labels, dim):
    probabilities = probabilities / probabilities.sum(dim, keepdim=True)
    return -(labels * probabilities.clamp(1e-7, 1 - 1e-7).log()).sum(dim)


def focal_weights(probabilities, labels, gamma, alpha=None):
    weights = (1 - labels * probabilities - (1 - labels) * (1 - probabilities)).pow(gamma)
    return weights if alpha is None else weights * (labels * alpha + (1 - labels) * (1 - alpha))


def categorical_focal_crossentropy(probabilities, labels, dim, gamma, alpha):
    probabilities = (probabilities / probabilities.sum(dim, keepdim=True)).clamp(1e-7, 1 - 1e-7)
    return -(alpha * (1 - probabilities).pow(gamma) * labels * probabilities.log()).sum(dim)


def absolute_percentage_error(outputs, targets):
    return 100 * (targets - outputs).abs() / targets.abs().clamp(min=1e-7)


def squared_logarithmic_error(outputs, targets):
    return (outputs.clamp(min=1e-7).log1p() - targets.clamp(min=1e-7).log1p()).square()


def log_cosh(outputs, targets):
    error = outputs - targets
    return error + F.softplus(-2 * error) - 0.6931471805599453


def poisson(outputs, targets):
    return outputs - targets * (outputs + 1e-7).log()


def hinge(outputs, labels):
    """Labels of 0 and 1 stand for -1 and 1."""
    are_binary = ((labels == 0) | (labels == 1)).all()
    return F.relu(1 - torch.where(are_binary, 2 * labels - 1, labels) * outputs)


def squared_hinge(outputs, labels):
    return hinge(outputs, labels).square()


def categorical_hinge(outputs, labels, dim):
    return F.relu(((1 - labels) * outputs).amax(dim) - (labels * outputs).sum(dim) + 1)


def kl_divergence(outputs, targets, dim):
    outputs, targets = outputs.clamp(1e-7, 1), targets.clamp(1e-7, 1)
    return (targets * (targets / outputs).log()).sum(dim)


def cosine_similarity(outputs, targets, dim):
    """As a loss, it has a minus."""
    return -(F.normalize(outputs, dim=dim, eps=1e-6) * F.normalize(targets, dim=dim, eps=1e-6)).sum(dim)
