"""A stored model and a port that need no framework: both are chains, and the port computes in NumPy."""

import contextlib

import numpy as np

from tfadam._model import Graph, Layer, Node, StoredModel, Weight, ops
from tfadam._model.weights.groups import Kind, Part
from tfadam._model.weights.variables import Place, Variable, recognise_groups
from tfadam._resume.port import ForwardPass, Host, Port, PortLayer, TrialPass, Value


def dense(name, inputs, outputs):
    shapes = {"kernel": (inputs, outputs), "bias": (outputs,)}
    return Layer((name,), ops.Dense(), {role: Weight(f"{name}/{role}", shape) for role, shape in shapes.items()})


def stored_chain(width, *steps):
    """A step is a layer, or an operation without weights."""
    layers = [each if isinstance(each, Layer) else Layer((each.name,), each) for each in steps]
    node = first = Node(Layer(("x",), ops.Input()), type=ops.TensorType((None, width)))
    for layer in layers:
        node = Node(layer, [node])
        node.type = node.infer_type()
    owned = [(layer, role, weight) for layer in layers for role, weight in layer.weights.items()]
    random = np.random.default_rng(0)
    return StoredModel(
        weights={weight.key: weight for *_, weight in owned},
        tensors={weight.key: random.standard_normal(weight.shape, np.float32) for *_, weight in owned},
        shapes={weight.key: weight.shape for *_, weight in owned},
        groups=recognise_groups(
            Variable(weight.key, role, weight.shape, Place(each.path)) for each, role, weight in owned
        ),
        graph=Graph([first], [node]),
        layers=layers,
    )


class Linear:
    def __init__(self, name, inputs, outputs):
        self.name, self.shapes = name, {"kernel": (inputs, outputs), "bias": (outputs,)}
        self.names = [f"{name}.{role}" for role in self.shapes]

    def forward(self, x, kernel, bias, draw=None):
        return x @ kernel + bias


class Step:
    """A step without weights. `slope` is what its backward pass multiplies by, and `rate` that of its dropout."""

    names = ()

    def __init__(self, function=lambda x: x, slope=lambda x: 1, rate=0.0):
        self.function, self.slope, self.rate = function, slope, rate

    def factor(self, x, draw):
        return draw(ops.Draw(ops.DrawKind.MASK, x.shape, self.rate)) / (1 - self.rate) if draw and self.rate else 1

    def forward(self, x, draw=None):
        return self.function(x) * self.factor(x, draw)


TANH = Step(np.tanh, slope=lambda x: 1 - np.tanh(x) ** 2)


class _Trial:
    def __init__(self, steps, weight):
        self.steps, self.weight = steps, weight

    def run(self, inputs, *, training, numbers_for):
        values = list(inputs)
        for step in self.steps:
            values.append(step.forward(values[-1], *map(self.weight, step.names), draw=training and numbers_for))

        def gradient(cotangents, names):
            found, upstream = {}, cotangents[0]
            for step, x in zip(self.steps[::-1], values[-2::-1]):
                if step.names:
                    found |= dict(zip(step.names, (x.T @ upstream, upstream.sum(0))))
                    upstream = upstream @ self.weight(step.names[0]).T
                else:
                    upstream = upstream * step.slope(x) * step.factor(x, numbers_for)
            return found

        return TrialPass(values[-1:], {}, self.weight, gradient)


def port_chain(width, *steps):
    linears = [each for each in steps if each.names]
    shapes = {name: shape for each in linears for name, shape in zip(each.names, each.shapes.values())}
    value = first = Value("input", (2, width))
    for step in steps:
        weights = [Value(name, shapes[name], is_weight=True) for name in step.names]
        shape = (2, *shapes[step.names[1]]) if step.names else value.shape
        value = Value(type(step).__name__, shape, [value, *weights], step.forward)
    forward = ForwardPass(
        inputs=[first],
        example=[np.zeros((2, width), np.float32)],
        outputs=[value],
        own_weight=lambda name: np.zeros(shapes[name], np.float32),
        start_trial=lambda setup: contextlib.nullcontext(_Trial(steps, setup.weight)),
    )
    layers = [
        PortLayer(
            each.name, Kind.DENSE, each.shapes, {role: [Part(name)] for role, name in zip(each.shapes, each.names)}
        )
        for each in sorted(linears, key=lambda each: each.name)
    ]
    return Port(layers, shapes, {}, Host(), forward)
