"""Resuming inside Trainer, Lightning and nnx, against the TensorFlow run that did not stop; and leaving for torch.

`scripts/record_transformers.py` made the runs of transformers.
"""

import copy
import functools
import re
import shutil

import jax
import keras
import lightning
import numpy as np
import optax
import orbax.checkpoint
import pytest
import torch
import transformers
from flax import nnx
from networks import chain
from resuming import STOP, assert_same_losses, batches, keras_losses, keras_run, torch_losses
from support import ROOT
from torch import nn

import tfadam

RECORDED = ROOT / "tests/fixtures/transformers"
NOT_DECAYED = ["LayerNorm", "layer_norm", "bias"]
DATA = batches((4,), (4,))


def rate(step):
    return 0.01 * (step / 12 if step < 12 else 1 - (step - 12) / 18)


def losses_in_trainer(name, folder, checkpoint=None):
    recorded = np.load(RECORDED / name / "run.npz")
    words, labels = (torch.tensor(np.concatenate(recorded[key])) for key in ("words", "labels"))
    if labels.ndim > 1:
        labels[:, 0] = -100  # nothing predicts the first word, but Trainer would count it
    model = getattr(transformers, name)(transformers.AutoConfig.from_pretrained(RECORDED / name))
    optimizer = tfadam.torch.resume(
        model, RECORDED / name / "ckpt", example=words[:1], lr=rate, eps=1e-5, weight_decay=0.1,
        exclude_from_weight_decay=NOT_DECAYED, global_clipnorm=2.0,
        accept=["unchecked", "gradients"],  # the recorded run made its gradients dense before it clipped them
    )  # fmt: skip
    losses = []
    model.register_forward_hook(lambda module, inputs, output: losses.append(output.loss.item()))
    arguments = transformers.TrainingArguments(
        folder, max_steps=10, max_grad_norm=0, save_steps=5, per_device_train_batch_size=4, use_cpu=True,
        train_sampling_strategy="sequential", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    data = [{"input_ids": each, "labels": label} for each, label in zip(words, labels)]
    optimizers = optimizer, tfadam.torch.scheduler(optimizer)
    transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers).train(checkpoint)
    return losses, recorded["losses"]


@pytest.mark.parametrize("name", [path.name for path in sorted(RECORDED.iterdir()) if path.is_dir()])
def test_trainer_goes_on_as_tensorflow_did_also_after_a_restart(name, tmp_path):
    losses, expected = losses_in_trainer(name, tmp_path)
    assert_same_losses(losses, expected)
    assert_same_losses(losses_in_trainer(name, tmp_path, str(tmp_path / "checkpoint-5"))[0], expected[5:])


def recipe(heading):
    return re.search(f"## {heading}.*?```py\n(.*?)```", (ROOT / "docs/loops.md").read_text(), re.S)[1]


def test_the_manuals_recipe_for_trainer_runs_as_it_is_written(tmp_path, monkeypatch):
    class ThreeSteps(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            control.should_training_stop = state.global_step == 3

    folder = RECORDED / "BertForSequenceClassification"
    shutil.copytree(folder, tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    words, labels, losses = (torch.tensor(each) for each in np.load("run/run.npz").values())
    filled, model = (
        transformers.BertForSequenceClassification(transformers.AutoConfig.from_pretrained(folder)) for _ in "ab"
    )
    old = tfadam.torch.load_weights(filled, "run/ckpt", example=words[0], accept="unchecked").eval()(
        words[0], labels=labels[0]
    )
    assert_same_losses([old.loss.item()], losses[:1])  # so its logits are the old program's
    names = {
        "tfadam": tfadam,
        "model": model,
        "batch": words[0],
        "logits": old.logits.detach().numpy(),
        "data": [{"input_ids": each, "labels": label} for each, label in zip(words[0], labels[0])],
        "TrainingArguments": functools.partial(transformers.TrainingArguments, use_cpu=True, report_to=[]),
        "Trainer": functools.partial(transformers.Trainer, callbacks=[ThreeSteps()]),
    }
    exec(recipe("Hugging Face's Trainer"), names)
    assert names["optimizer"].export_state().step == STOP + 3
    assert names["trainer"].lr_scheduler.get_last_lr()[0] == pytest.approx(names["rate"](STOP + 3))


def test_adam_weight_decay_is_asked_for_what_its_file_lacks():
    folder = RECORDED / "BertForSequenceClassification"
    model = transformers.BertForSequenceClassification(transformers.AutoConfig.from_pretrained(folder))
    with pytest.raises(ValueError, match=r"(?s)learning rate is unknown.*weight_decay_rate is not stored"):
        tfadam.torch.resume(model, folder / "ckpt")
    with pytest.raises(ValueError, match="gradients: The run clipped the rows of a sparse gradient"):
        tfadam.torch.resume(model, folder / "ckpt", global_clipnorm=1.0)
    with pytest.raises(ValueError, match="'norm1', which no weight's name contains"):
        tfadam.torch.resume(model, folder / "ckpt", exclude_from_weight_decay=["norm1"])

    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
    with pytest.raises(ValueError, match="create_optimizer excludes"):
        tfadam.torch.resume(model, RECORDED / "whole.h5")
    optimizer = tfadam.torch.resume(
        model, RECORDED / "whole.h5", exclude_from_weight_decay=NOT_DECAYED, accept="assumed"
    )
    recorded = np.load(RECORDED / "whole.npz")
    assert_same_losses(torch_losses(model, optimizer, zip(recorded["x"], recorded["y"])), recorded["losses"])


def port():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def keras_model():
    return chain(keras, (4,), keras.layers.Dense(4, "tanh"), keras.layers.Dense(4))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "m.keras"
    schedule = keras.optimizers.schedules.CosineDecay(0.0, 15, warmup_target=0.05, warmup_steps=12)
    return path, keras_run(keras_model(), keras.optimizers.Adam(schedule), DATA, path)


def test_keras_3_searches_a_variables_own_name_and_its_method_works_after_resume(tmp_path):
    optimizer = keras.optimizers.AdamW(0.05, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["dense", "bias"])
    expected = keras_run(keras_model(), optimizer, DATA, path := tmp_path / "m.keras")
    optimizer = tfadam.torch.resume(model := port(), path, exclude_from_weight_decay=["dense", "bias"])
    assert_same_losses(torch_losses(model, optimizer, DATA[STOP:]), expected)
    optimizer = tfadam.keras.resume(model := keras_model(), path, accept="assumed")
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    assert_same_losses(keras_losses(model, optimizer, DATA[STOP:]), expected)


def test_the_scheduler_stands_at_the_resumed_step_and_others_are_refused(run):
    optimizer = tfadam.torch.resume(model := port(), run[0])
    scheduler = tfadam.torch.scheduler(optimizer)
    assert isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler)
    assert (scheduler.last_epoch, scheduler.get_last_lr()) == (STOP, [pytest.approx(0.05 * 10 / 12)])
    torch_losses(model, optimizer, DATA[:1])
    scheduler.step()
    scheduler.load_state_dict(scheduler.state_dict())
    assert (scheduler.last_epoch, scheduler.get_last_lr()) == (STOP + 1, [pytest.approx(0.05 * 11 / 12)])
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    with pytest.raises(ValueError, match=r"tfadam\.torch\.scheduler"):
        torch_losses(model, optimizer, DATA[:1])


class Lit(lightning.LightningModule):
    def __init__(self, path, resumes_late=False):
        super().__init__()
        self.net, self.path, self.losses = port(), path, []
        self.resumed = None if resumes_late else tfadam.torch.resume(self.net, path)

    def training_step(self, batch):
        loss = (self.net(batch[0]) - batch[1]).square().mean()
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        optimizer = self.resumed or tfadam.torch.resume(self.net, self.path)
        return [optimizer], [tfadam.torch.scheduler(optimizer)]


def fit(module, data, epochs, folder, checkpoint=None):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(max_epochs=epochs, accelerator="cpu", default_root_dir=folder, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(data, batch_size=None), ckpt_path=checkpoint)
    return trainer


@pytest.mark.parametrize("resumes_late", [False, True])
def test_lightning_restarts_rightly_or_says_where_the_call_belongs(resumes_late, run, tmp_path):
    path, expected = run
    first, second = Lit(path, resumes_late), Lit(path, resumes_late)
    fit(first, DATA[STOP : STOP + 5], 1, tmp_path).save_checkpoint(tmp_path / "last.ckpt")
    assert_same_losses(first.losses, expected[:5])
    if resumes_late:
        with pytest.raises(ValueError, match=r"resume has replaced the weights.*in __init__ or before fit"):
            fit(second, DATA[STOP + 5 :], 2, tmp_path, tmp_path / "last.ckpt")
    else:
        fit(second, DATA[STOP + 5 :], 2, tmp_path, tmp_path / "last.ckpt")
        assert_same_losses(second.losses, expected[5:])


def test_the_manuals_recipe_for_lightning_runs_as_it_is_written(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples/run", tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    network = lambda: nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))
    exec(recipe("Lightning"), names := {"lightning": lightning, "tfadam": tfadam, "Network": network})
    losses = []

    class WithAStep(names["Lit"]):
        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self.net(batch[0].movedim(-1, 1)), batch[1])
            losses.append(loss.item())
            return loss

    recorded = np.load("run/next_steps.npz")
    data = list(zip(recorded["images"], recorded["labels"]))
    fit(first := WithAStep(), data[:5], 1, tmp_path).save_checkpoint("last.ckpt")
    fit(WithAStep(), data[5:], 2, tmp_path, "last.ckpt")
    assert_same_losses(losses, recorded["losses"])
    loaded = WithAStep.load_from_checkpoint("last.ckpt")
    torch.testing.assert_close(loaded.state_dict(), first.state_dict(), rtol=0, atol=0)
    assert loaded.resumed.export_state().step == STOP


def test_the_weights_may_come_after_the_state_dict_but_must_come(run):
    optimizer = tfadam.torch.resume(model := port(), run[0])
    torch_losses(model, optimizer, DATA[STOP : STOP + 5])
    restarted = tfadam.torch.resume(again := port(), run[0])
    restarted.load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="Load the model's state too"):
        torch_losses(again, restarted, DATA[:1])
    again.load_state_dict(model.state_dict())
    assert_same_losses(torch_losses(again, restarted, DATA[STOP + 5 :]), run[1][5:])


class Network(nnx.Module):
    def __init__(self, dropout=0.0, momentum=0.99):
        rngs = nnx.Rngs(0)
        self.b, self.a = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(4, epsilon=1e-3, momentum=momentum, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x):
        return self.b(self.dropout(nnx.tanh(self.norm(self.a(x)))))


@nnx.jit
def nnx_step(model, optimizer, x, y):
    loss, gradients = nnx.value_and_grad(lambda model: ((model(x) - y) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


def test_nnx_goes_on_as_keras_did_also_after_a_restart_from_orbax(tmp_path):
    layers = keras.layers
    body = layers.Dense(4, use_bias=False), layers.BatchNormalization(), layers.Activation("tanh"), layers.Dense(4)
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 5, 0.5)
    expected = keras_run(chain(keras, (4,), *body), keras.optimizers.Adam(schedule), DATA, path := tmp_path / "m.keras")
    with pytest.raises(ValueError, match=r"(?s)random layers differ.*'norm' .* has momentum 0.9,"):
        tfadam.jax.resume_nnx(Network(dropout=0.5, momentum=0.9), path)

    optimizer = tfadam.jax.resume_nnx(model := Network(), path, example=DATA[0][0])
    losses = [float(nnx_step(model, optimizer, *batch)) for batch in DATA[STOP : STOP + 5]]
    with orbax.checkpoint.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", nnx.state((model, optimizer)))
        checkpointer.wait_until_finished()
        optimizer = tfadam.jax.resume_nnx(model := Network(), path)
        nnx.update((model, optimizer), checkpointer.restore(tmp_path / "saved", nnx.state((model, optimizer))))
    losses += [float(nnx_step(model, optimizer, *batch)) for batch in DATA[STOP + 5 :]]
    assert_same_losses(losses, expected)
    assert optimizer.step[...] == 2 * STOP


def test_import_state_lets_an_injected_schedule_go_on():
    schedule, params = optax.linear_schedule(0.1, 0.0, 8), {"w": np.ones(3, "f")}
    injected = optax.chain(optax.identity(), optax.inject_hyperparams(tfadam.jax.adam)(schedule))
    adam, state = tfadam.jax.adam(0.1), injected.init(params)
    for _ in range(4):
        _, state = injected.update(params, state, params)
    imported = adam.import_state(adam.export_state(state), injected.init(params))
    ours, theirs = (jax.tree.leaves(injected.update(params, each, params)) for each in (imported, state))
    np.testing.assert_equal(list(map(np.asarray, ours)), list(map(np.asarray, theirs)))


@pytest.mark.parametrize("amsgrad", [False, True])
def test_torchs_own_adamw_takes_over(amsgrad):
    """With a tiny epsilon the two rules are the same."""
    torch.manual_seed(0)
    options = {"lr": 0.05, "eps": 1e-12, "weight_decay": 0.1, "amsgrad": amsgrad}
    ours = tfadam.torch.AdamW((model := port()).parameters(), **options)
    torch_losses(model, ours, DATA[:STOP])
    stayed = copy.deepcopy((model, ours))
    theirs = torch.optim.AdamW(reversed(list(model.parameters())), **options)
    tfadam.torch.hand_over(ours, theirs)
    assert_same_losses(torch_losses(model, theirs, DATA[STOP:]), torch_losses(*stayed, DATA[STOP:]))
    with pytest.raises(ValueError, match="which the optimizer lacks"):
        tfadam.torch.hand_over(ours, torch.optim.AdamW(port().parameters()))
