"""The proof as a whole: search on stand-in weights, look for a rival pairing, and check on the real weights."""

from tfadam._resume.forward_pass import ForwardPass, NotRunError
from tfadam._resume.layers import LOOSE, Kind, Layer, Part
from tfadam._resume.links import Links
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.proof import checks, dropout, probes, result, rivals
from tfadam._resume.proof.attempts import Attempt, Question, Searcher
from tfadam._resume.proof.result import Proof
from tfadam._resume.proof.search import Rules
from tfadam._resume.proof.sides import ModelSide
from tfadam._resume.refusals import PASS_EXPECTED

_MOST_FAULTS = 3


def prove(question: Question) -> Proof:
    searcher = Searcher(question)
    stored = searcher.stored
    if all(node.op == "unknown" for node in stored.first_user.values()):
        return result.unchecked("none of the stored layers is of a kind that tfadam can run", PASS_EXPECTED)
    try:
        sides = _model_sides(searcher)
    except NotRunError as failure:
        proof = result.unchecked(f"the model could not be run: {failure}", failure.remedy, failure.__cause__)
        return proof._replace(is_known_to_fail=failure.__cause__ is not None)
    if not sides:
        return result.unchecked("no stored weight is used before a layer that keeps its own", "Compare it yourself.")
    starts = [(side, feed) for side in sides for feed in probes.feeds(side.forward.example, stored)]
    if not starts:
        ours = [each.shape for each in sides[0].forward.example]
        theirs = [node.attributes.get("shape") for node in stored.graph.inputs]
        return Proof(
            Links(open_points=[OpenPoint(Word.OUTPUTS, f"The model takes {ours}, but the run took {theirs}.")]),
        )

    attempts = [searcher.attempt(side, feed) for side, feed in starts]
    if all(each.outcome.fault for each in attempts):
        later = [(side, moved) for side, feed in starts if (moved := probes.past_the_rescaling(feed, stored))]
        attempts += [searcher.attempt(side, feed) for side, feed in later]
    agreeing = [each for each in attempts if not each.outcome.fault]
    if not agreeing:
        return _with_faults(searcher, max(attempts, key=lambda each: each.outcome.progress))

    best, points = rivals.best_of(searcher, agreeing)
    if any(len(probes.feeds(side.forward.example, stored)) == probes.MOST_FEEDS for side in sides):
        points += rivals.of_untried_inputs(best)
    points += checks.open_points(
        stored, best.side, best.feed, best.outcome, searcher.real_weight, searcher.of_other_networks(best.side)
    )
    points += dropout.open_points(best.walk, [ending.output for ending in best.outcome.endings.values()])
    return result.of(best, points)


def _model_sides(searcher: Searcher) -> list[ModelSide]:
    """Returns the pass on the caller's example, or else each on a made-up one that the model takes."""
    model, corrections = searcher.question.model, searcher.question.corrections
    passes = [model.forward] if model.forward else _made_up_passes(searcher)
    in_layers = {name for layer in model.layers for name in (*layer.tensor_names(), layer.second_bias)}
    named_buffers = [
        Layer(name, Kind.TENSOR, {LOOSE: model.shapes[name]}, {LOOSE: [Part(name)]})
        for name in dict.fromkeys(corrections.tensors.values())
        if name not in in_layers
    ]
    layers = [*model.layers, *named_buffers]
    sides = [ModelSide(each, layers, model.shapes, corrections.kept_names) for each in passes]
    return [side for side in sides if side.layers]


def _made_up_passes(searcher: Searcher) -> list[ForwardPass]:
    model = searcher.question.model
    if model.trace is None:
        assert model.not_run is not None
        raise model.not_run
    passes = []
    failures = []
    for example in probes.made_up_examples(searcher.stored, model.host.may_move_axes):
        try:
            passes.append(model.trace(example))
        except NotRunError as failure:  # it may take the input with its axes in another order
            failures.append(failure)
    if passes:
        return passes
    if not failures:
        raise NotRunError("no input could be made up from the stored shapes", model.how_to_run)
    furthest = max(failures, key=lambda each: each.steps_taken)
    are_sizes_made_up = any(None in node.attributes["shape"][1:] for node in searcher.stored.graph.inputs)
    if are_sizes_made_up and furthest.__cause__ is not None:
        furthest.remedy = model.how_to_run
    raise furthest


def _with_faults(searcher: Searcher, attempt: Attempt) -> Proof:
    """Goes past each fault with the stored numbers, to show the next one and to pair what follows."""
    faults = []
    while attempt.outcome.fault:
        faults.append(attempt.outcome.fault)
        if len(faults) > _MOST_FAULTS or faults[-1].stage == len(attempt.side.stages):
            break
        further = searcher.attempt(
            attempt.side, attempt.feed, Rules(overruled=frozenset(each.stage for each in faults))
        )
        if further.outcome.fault and further.outcome.fault.stage <= faults[-1].stage:
            break
        attempt = further
    texts = [fault.text for fault in faults[:_MOST_FAULTS]]
    model = searcher.question.model
    if model.trace is not None and model.host.may_move_axes and faults[0].stage <= 1:
        texts[0] += " If the model takes its input in another form than the run did, pass example."
    return result.of(attempt, [OpenPoint(Word.OUTPUTS, text) for text in texts])
