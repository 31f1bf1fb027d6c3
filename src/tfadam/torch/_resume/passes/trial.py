"""Running the model itself, in float32 on the CPU, on copies of its tensors and with our random numbers."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tfadam._backends.torch import compat
from tfadam._model.ops import Draw, DrawKind
from tfadam._resume.port import Cotangents, LayerUse, NotRunError, NumbersFor, TrialPass, TrialSetup, user_line
from tfadam._state import Array
from tfadam.torch._resume import containers
from tfadam.torch._resume.passes import no_trace, replay
from tfadam.torch._resume.passes.replay import tensors_in


class Subject(NamedTuple):
    model: nn.Module
    weights: Mapping[str, Tensor]
    example: Any
    output_places: Sequence[int]  # among the tensors that the model returns


@contextlib.contextmanager
def started(subject: Subject, setup: TrialSetup) -> Iterator["_Trial"]:
    with no_trace.leaving_no_trace(subject.model), torch.inference_mode(False), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield _Trial(subject, setup)


class _Trial:
    def __init__(self, subject: Subject, setup: TrialSetup) -> None:
        self._subject = subject
        self._watched = setup.watched
        self._copies = {
            name: _copy_of(each, setup.weight(name), name in setup.frozen) for name, each in subject.weights.items()
        }
        self._copy_by_identity = {id(subject.weights[name]): copy for name, copy in self._copies.items()}
        self._places: dict[str, tuple[dict[str, Any], str]] = {}  # where each weight is held
        names = {id(tensor): name for name, tensor in subject.weights.items()}
        for module in list(subject.model.modules()):
            for table in compat.tables_of(module):
                for attribute, held in table.items():
                    self._places.setdefault(names.get(id(held), ""), (table, attribute))
                    table[attribute] = self._replacement(held)
            if type(module) is nn.SyncBatchNorm:
                module.__class__ = compat.BatchNormOfAnyRank  # type: ignore[assignment]
        model = subject.model
        self._kept_in_eval = [module for module in model.modules() if model.training and not module.training]

    def _replacement(self, held: object) -> object:
        if isinstance(held, nn.Module):  # a wrapper for data parallelism would wait for the other processes
            return containers.unwrapped(held)
        if id(held) in self._copy_by_identity:
            return self._copy_by_identity[id(held)]
        return held.detach().to("cpu", copy=True) if isinstance(held, Tensor) else held

    def run(self, inputs: Sequence[Array], *, training: bool, numbers_for: NumbersFor) -> TrialPass:
        model = self._subject.model
        tensors = [torch.from_numpy(each.copy()) for each in inputs]
        remaining = iter(tensors)
        example = replay.with_tensors(self._subject.example, lambda _: next(remaining))
        watcher = _Watcher(self._copies, self._watched, tensors, self._copy_by_identity)
        draws = _Draws(numbers_for)
        try:
            self._set_mode(training)
            with torch.set_grad_enabled(training), draws, watcher:
                returned = list(tensors_in(no_trace.call(model, example)))
        except Exception as error:
            raise NotRunError.raised_on([each.shape for each in inputs], error, remedy="") from error
        outputs = [returned[place] for place in self._subject.output_places if place < len(returned)]
        by_source: dict[int | str, Tensor] = dict([*enumerate(outputs), *watcher.outputs.items()])
        return TrialPass(
            outputs=list(map(replay.as_array, outputs)),
            uses=watcher.uses,
            weight_after=self._weight,
            gradient=functools.partial(self._gradient, by_source, draws, watcher),
        )

    def _set_mode(self, training: bool) -> None:
        if training:
            self._subject.model.train()
        for module in self._kept_in_eval if training else self._subject.model.modules():
            module.training = False

    def _weight(self, name: str) -> Array:
        table, attribute = self._places[name]  # a module may have assigned a new tensor
        return replay.as_array(table[attribute])

    def _gradient(
        self,
        by_source: Mapping[int | str, Tensor],
        draws: "_Draws",
        watcher: "_Watcher",
        cotangents: Cotangents,
        names: Collection[str],
    ) -> dict[str, Array]:
        sources = [source for source in cotangents if by_source[source].requires_grad]
        for copy in self._copies.values():
            copy.grad = None
        try:
            with draws, watcher:  # a checkpointed module runs again
                factors = [torch.from_numpy(np.array(cotangents[each], np.float32)) for each in sources]
                torch.autograd.backward([by_source[each] for each in sources], factors, retain_graph=True)
        except Exception as error:
            raise NotRunError(f"its backward pass raised {error!r:.400}") from error
        return {
            name: replay.as_array(grad.to_dense()) for name in names if (grad := self._copies[name].grad) is not None
        }


def _copy_of(tensor: Tensor, value: Array, is_frozen: bool) -> Tensor:
    copy = torch.from_numpy(np.array(value, np.float32, order="C"))
    if not isinstance(tensor, nn.Parameter):
        return copy
    parameter = nn.Parameter(copy, requires_grad=tensor.requires_grad and not is_frozen)
    for hook in compat.gradient_hooks(tensor) if parameter.requires_grad else ():
        parameter.register_hook(hook)
    return parameter


class _Watcher(TorchFunctionMode):
    """Keeps the model in float32 on the CPU, and notes where each watched weight first meets the data."""

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        watched: Collection[str],
        inputs: Sequence[Tensor],
        copies: Mapping[int, Tensor],
    ) -> None:
        super().__init__()
        self.uses: dict[str, LayerUse] = {}
        self.outputs: dict[str, Tensor] = {}
        self._copies = copies
        self._from_inputs = compat.ByTensor(dict.fromkeys(inputs, True))
        self._watched_in = compat.ByTensor({weights[name]: [name] for name in watched})  # without meeting an input yet

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        args, kwargs = replay.mapped((tuple(args), kwargs or {}), self._for_the_cpu)
        operation = replay.name_of(func)
        if operation in replay.CONVERSIONS:
            return args[0]
        with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else contextlib.nullcontext():
            result = func(*args, **kwargs)
        if outputs := list(tensors_in(args[0] if operation == "__setitem__" else result)):
            self._note(operation, list(tensors_in((args, kwargs))), outputs)
        return result

    def _for_the_cpu(self, argument: object) -> object:
        if not isinstance(argument, Tensor):
            return replay.for_the_cpu(argument)
        if id(argument) in self._copies:  # the model has a second reference to a weight
            return self._copies[id(argument)]
        return argument.to("cpu", torch.float32 if argument.is_floating_point() else argument.dtype)

    def _note(self, operation: str, arguments: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        if operation in replay.LIKE_ANOTHER:
            arguments = arguments[:1]
        names = [name for each in arguments for name in self._watched_in.get(each, ())]
        data = [each for each in arguments if each in self._from_inputs]
        for output in outputs:
            if data:
                self._from_inputs[output] = True
            elif names:
                self._watched_in[output] = names
        for name in (each for each in names if data and each not in self.uses):
            self.outputs[name] = outputs[0].clone()  # an activation may write to it
            self.uses[name] = LayerUse(
                operation.strip("_"), replay.as_array(data[0]), replay.as_array(self.outputs[name])
            )


class _Draws(compat.DispatchMode):
    """Puts our numbers in place of torch's. Every kind of dropout comes down to one of these operations on the CPU."""

    def __init__(self, numbers_for: NumbersFor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._numbers_for = numbers_for

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, object] | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        parameters = args[1:] if name.endswith("_") else args
        if name in ("bernoulli", "bernoulli_"):
            share_kept = torch.as_tensor(parameters[-1] if parameters else 0.5, dtype=torch.float64).mean().item()
            return result.copy_(self._numbers(DrawKind.MASK, result, rate=1 - share_kept))
        if name in ("rand", "rand_like", "uniform_"):
            low, high = _or_zero_and_one(parameters if name == "uniform_" else ())
            return result.copy_(low + (high - low) * self._numbers(DrawKind.UNIFORM, result))
        if name in ("randn", "randn_like", "normal", "normal_"):
            mean, deviation = _or_zero_and_one(parameters if "normal" in name else ())
            return result.copy_(mean + deviation * self._numbers(DrawKind.NORMAL, result))
        return result

    def _numbers(self, kind: DrawKind, like: Tensor, rate: float = 0.0) -> Tensor:
        return torch.from_numpy(self._numbers_for(Draw(kind, tuple(like.shape), rate, line=user_line())))


def _or_zero_and_one(parameters: Sequence[Any]) -> tuple[Any, Any]:
    """Returns a distribution's two parameters. torch leaves out those that are at their defaults."""
    first = parameters[0] if parameters else 0
    second = parameters[1] if len(parameters) > 1 else 1
    return first, second
