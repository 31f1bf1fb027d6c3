"""What resuming needs to know of torch as a framework."""

from collections.abc import Iterator, Sequence

from torch import nn

from tfadam._backends.torch import tensors
from tfadam._model import Regularizer
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.port import Host, Share
from tfadam._settings import Settings


class Torch(Host):
    may_move_axes = True
    keywords = ("maximize", "fused", "foreach", "capturable", "differentiable", "decoupled_weight_decay")
    how_to_freeze_a_norm = "Keep it in eval(), also when the model's train() is called."
    how_to_train_a_norm = "Take it out of eval(), and let it track its running statistics."
    what_stops_a_gradient = "a detach or a no_grad"

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def momentum_in_its_terms(self, momentum: float) -> float:
        return 1 - momentum

    def penalty_line(self, names: Sequence[str], regularizer: Regularizer) -> str:
        l1, l2, _ = regularizer
        terms = [f"{factor} * w.{function}().sum()" for factor, function in ((l1, "abs"), (l2, "square")) if factor]
        return f"loss += sum({' + '.join(terms)} for w in map(model.get_parameter, {list(names)}))"

    def can_clip(self, shares: Sequence[Share]) -> bool:
        is_sharded = any(map(tensors.is_distributed, self._model.parameters()))
        if len(shares) == 1:
            return True
        return not is_sharded and all(share.rows is not None for share in shares)

    def further_points(self, settings: Settings) -> Iterator[OpenPoint]:
        activation = getattr(getattr(self._model, "config", None), "hidden_act", None)
        if settings.variant == "bert" and activation == "gelu":
            text = 'BERT computes GELU by its tanh formula. Set hidden_act="gelu_new" in the model\'s config.'
            yield OpenPoint(Word.OUTPUTS, text)
