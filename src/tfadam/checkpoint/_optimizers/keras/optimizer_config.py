"""From the configuration that Keras stores of an optimizer to our settings, and to what they leave out."""

import dataclasses
import re
from typing import NamedTuple

from tfadam import _schedules
from tfadam._schedules import StoredSchedule
from tfadam._settings import CLIP_LIMITS
from tfadam._support import json_values
from tfadam._support.messages import listed
from tfadam._variants import VARIANTS
from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._optimizers import classes
from tfadam.checkpoint._optimizers.classes import Rule
from tfadam.checkpoint._optimizers.inventory import AdamRecord, Topic

_SETTING_OF_KEY = {"beta_1": "beta1", "beta_2": "beta2"} | {
    key: key for key in ("epsilon", "amsgrad", "lazy", "nesterov", *CLIP_LIMITS)
}
_KERAS_OPTIONS = (
    "use_ema",
    "ema_momentum",
    "ema_overwrite_frequency",
    "gradient_accumulation_steps",
    "loss_scale_factor",
)
_LOSS_SCALE_OPTIONS = ("initial_scale", "dynamic_growth_steps")
_KNOWN_KEYS = {
    *_SETTING_OF_KEY, *_KERAS_OPTIONS, "name", "lr", "learning_rate", "decay", "variant", "jit_compile",
    "is_legacy_optimizer",
}  # fmt: skip
_KEYS_OF_OTHER_RULES = {
    "sma_threshold",
    "rectify",
    "final_lr",
    "schedule_decay",
    "exclude_from_layer_adaptation",
    "rho",
}
_WARMUP_KEYS = {"warmup_steps", "decay_steps", "min_lr", "weight_decay", "weight_decay_pattern"}


class Compiled(NamedTuple):
    """The optimizer that a model was compiled with, from inside any wrappers."""

    class_name: str = ""
    config: json_values.Object = {}  # noqa: RUF012  (it is never changed)
    wrappers: tuple[str, ...] = ()
    is_custom: bool = False  # Keras cannot build it again without someone's code
    loss_scale_options: tuple[tuple[str, float], ...] = ()

    @classmethod
    def of_model(cls, source: Source) -> "Compiled":
        return cls.of(source.training.get("optimizer_config") or source.training.get("optimizer"))

    @classmethod
    def of(cls, serialized: object) -> "Compiled":
        if isinstance(serialized, str):
            return cls(class_name=serialized)
        outer = json_values.as_object(serialized)
        class_name = json_values.as_text(outer.get("class_name"))
        config = json_values.as_object(outer.get("config"))
        rate = config.get("learning_rate")
        has_custom_rate = isinstance(rate, dict) and (_keras_schedule(rate) is None or _is_from_transformers(rate))
        is_custom = bool(class_name) and (not classes.is_keras_own(class_name) or not _is_from_keras(outer))
        wrapped = config.get("inner_optimizer") or config.get("optimizer")
        if not wrapped:
            return cls(class_name, config, is_custom=is_custom or has_custom_rate)
        inner = cls.of(wrapped)
        options = tuple((key, config[key]) for key in _LOSS_SCALE_OPTIONS if _is_number(config.get(key)))
        if config.get("dynamic") is False:  # Keras 3 has no fixed scale, but one that never grows is the same
            options += (("dynamic_growth_steps", 2**31 - 1),)
        return inner._replace(
            wrappers=(class_name, *inner.wrappers),
            is_custom=is_custom or inner.is_custom,
            loss_scale_options=options + inner.loss_scale_options,
        )

    @property
    def rule(self) -> Rule:
        """A class of the user's own may be Adam only if it has the arguments of Keras's."""
        by_name = classes.rule_of(self.class_name)
        if by_name is not Rule.UNKNOWN or not self.config:
            return by_name
        has_adams_arguments = {"beta_1", "beta_2", "amsgrad"} <= self.config.keys()
        return Rule.UNKNOWN if has_adams_arguments and not _KEYS_OF_OTHER_RULES & self.config.keys() else Rule.OTHER

    @property
    def is_legacy(self) -> bool:
        """Whether it descends from the optimizers before Keras 2.11."""
        return "use_ema" not in self.config or bool(self.config.get("is_legacy_optimizer"))

    @property
    def batches_per_step(self) -> int:
        steps = self.config.get("gradient_accumulation_steps")
        return steps if isinstance(steps, int) and steps > 1 else 1


def _is_from_keras(serialized: json_values.Object) -> bool:
    return "module" not in serialized or json_values.as_text(serialized["module"]).startswith(("keras", "tf_keras"))


def _is_from_transformers(serialized: object) -> bool:
    return json_values.as_text(json_values.as_object(serialized).get("module")).startswith("transformers.")


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float))


def new_record(name: str, compiled: Compiled, default_variant: str, keras_version: str = "") -> AdamRecord:
    config = compiled.config
    variant = config.get("variant")
    if not (isinstance(variant, str) and variant in VARIANTS):
        variant = default_variant if not config else "keras-legacy" if compiled.is_legacy else "keras"
    adam = AdamRecord(name, {"variant": variant})
    adam.settings |= {setting: config[key] for key, setting in _SETTING_OF_KEY.items() if _is_number(config.get(key))}
    _add_rate(adam, compiled, keras_version)
    understood = _KNOWN_KEYS | _add_decay(adam, compiled)
    _correct_clipping(adam, keras_version)
    _add_keras_options(adam, compiled)
    add_class(adam, compiled.class_name)
    for wrapper in compiled.wrappers:
        add_wrapper(adam, wrapper)
    if config and classes.rule_of(compiled.class_name) is Rule.UNKNOWN:
        adam.lacks(Topic.CLASS, f"The run used the class {compiled.class_name!r}, whose rule may differ from Adam's.")
    if own_options := [f"{key}={value}" for key, value in config.items() if key not in understood]:
        adam.lacks(Topic.OWN_OPTIONS, f"{compiled.class_name!r} has options of its own: {listed(own_options)}.")
    return adam


def compiled_settings(source: Source) -> json_values.Object:
    """Returns the settings of the Adam that a model was compiled with, also if the file has none of its state."""
    compiled = Compiled.of_model(source)
    return new_record("", compiled, "keras").settings if compiled.rule is Rule.ADAM else {}


def add_class(adam: AdamRecord, class_name: str) -> None:
    if classes.plain(class_name) == "lazyadam":
        adam.settings["lazy"] = True
        if adam.settings.get("amsgrad"):
            adam.lacks(Topic.OWN_OPTIONS, "LazyAdam ignores amsgrad in sparse steps. Pass amsgrad=False for a table.")


def add_wrapper(adam: AdamRecord, wrapper: str) -> None:
    if classes.plain(wrapper).startswith("lossscale"):
        adam.lacks(Topic.LOSS_SCALE)
    else:
        adam.lacks(Topic.WRAPPER, f"Adam ran inside the wrapper {wrapper!r}, which tfadam does not reproduce.")


def _add_rate(adam: AdamRecord, compiled: Compiled, keras_version: str) -> None:
    config = compiled.config
    stored = config.get("learning_rate", config.get("lr"))
    if stored is None:
        return
    rate = _number_or_schedule(stored)
    if rate is None:
        name = json_values.as_object(stored).get("class_name")
        adam.lacks(Topic.RATE, f"The learning rate came from the custom schedule {name!r}, whose code is not stored.")
        return
    decay = config.get("decay")
    if compiled.is_legacy and _is_number(decay) and decay:
        rate = _schedules.LegacyDecay(rate, decay, by_reciprocal=is_standalone_keras(keras_version))
    if _is_adam_warmup(compiled) and isinstance(rate, float):
        rate = _schedules.LinearWarmup(rate, config["warmup_steps"], config["decay_steps"], config["min_lr"])
    adam.settings["learning_rate"] = rate


def _number_or_schedule(stored: object) -> float | StoredSchedule | None:
    stored = json_values.plain_value(stored)
    return float(stored) if isinstance(stored, (int, float)) else _keras_schedule(json_values.as_object(stored))


def _keras_schedule(serialized: json_values.Object) -> StoredSchedule | None:
    """Returns the schedule, or None unless it is one of Keras's own with plain numbers for arguments."""
    class_name = json_values.as_text(serialized.get("class_name"))
    config = json_values.as_object(serialized.get("config"))
    if class_name == "StoredSchedule" or class_name == "tfadam>StoredSchedule":
        return _schedules.from_data(config) if "schedule" in config else None
    if class_name == "WarmUp" and _is_from_transformers(serialized):  # other libraries' count differently
        later = _keras_schedule(json_values.as_object(config.get("decay_schedule_fn")))
        numbers = {name: config.get(name) for name in ("initial_learning_rate", "warmup_steps", "power")}
        given = {name: value for name, value in numbers.items() if isinstance(value, (int, float))}
        return _schedules.WarmUp(decay_schedule_fn=later, **given) if later and given == numbers else None
    kind = _schedules.KERAS_SCHEDULES.get(class_name)
    if kind is None or not _is_from_keras(serialized):
        return None
    arguments = {
        name: json_values.plain_value(value) for name, value in config.items() if name != "name" and value is not None
    }
    fields = dataclasses.fields(kind)
    required = {field.name for field in fields if field.default is dataclasses.MISSING}
    takes_lists = kind is _schedules.PiecewiseConstantDecay
    are_numbers = all(
        (isinstance(value, tuple) and value and all(map(_is_number, value))) if takes_lists else _is_number(value)
        for value in arguments.values()
    )
    return kind(**arguments) if are_numbers and required <= arguments.keys() <= {f.name for f in fields} else None


def _is_adam_warmup(compiled: Compiled) -> bool:
    """Returns whether it is keras-bert's class, with all of its arguments."""
    numbers = ("warmup_steps", "decay_steps", "min_lr", "weight_decay", "beta_1", "beta_2")
    is_named = classes.plain(compiled.class_name) in ("adamwarmup", "adamwarmupv1", "adamwarmupv2")
    return is_named and all(_is_number(compiled.config.get(key)) for key in numbers)


def _add_decay(adam: AdamRecord, compiled: Compiled) -> set[str]:
    """Returns the keys that it has understood. Among legacy classes, `weight_decay` means what each author chose."""
    config = compiled.config
    settings = adam.settings
    if _is_adam_warmup(compiled) and "learning_rate" in settings:
        if config["weight_decay"]:
            settings["weight_decay"] = _schedules.DecayByStepSize(
                config["weight_decay"], settings["learning_rate"], settings["beta1"], settings["beta2"]
            )
        if config["weight_decay"] and config.get("weight_decay_pattern") is not None:
            sentence = f"Only variables whose names contain one of {config['weight_decay_pattern']} decayed."
            adam.lacks(Topic.DECAY_EXCLUSIONS, sentence)
        return _WARMUP_KEYS
    if classes.plain(compiled.class_name) == "adamweightdecay":
        _add_decay_of_transformers(adam, config)
        return {"weight_decay_rate"}
    is_addons = compiled.is_legacy and classes.plain(compiled.class_name) == "adamw"
    if compiled.is_legacy and not is_addons:
        return set()
    if config.get("weight_decay"):
        decay = _number_or_schedule(config["weight_decay"])
        if decay is None:
            adam.lacks(Topic.DECAY, "The weight decay came from a custom schedule, whose code is not stored.")
        else:
            settings["weight_decay"] = decay
        if not is_addons:
            adam.lacks(Topic.DECAY_EXCLUSIONS)
    return {"weight_decay", "exclude_from_weight_decay"}


def _add_decay_of_transformers(adam: AdamRecord, config: json_values.Object) -> None:
    """Adds the settings of AdamWeightDecay.

    AdamWeightDecay is a legacy class, but its decay is that of Keras's AdamW: first, and scaled by the rate.
    """
    adam.settings["variant"] = "keras"
    usual = 'create_optimizer excludes ["LayerNorm", "layer_norm", "bias"].'
    if not _is_number(config.get("weight_decay_rate")):
        adam.lacks(Topic.DECAY, "The run used AdamWeightDecay, but its weight_decay_rate is not stored.")
    else:
        adam.settings["weight_decay"] = config["weight_decay_rate"]
        if not _is_from_transformers(config.get("learning_rate")) and config.keys().isdisjoint(CLIP_LIMITS):
            adam.lacks(
                Topic.CLIPPING, "The Model Garden's AdamWeightDecay has a global_clipnorm of 1, and does not store it."
            )
    adam.lacks(Topic.DECAY_EXCLUSIONS, f"AdamWeightDecay does not store which variables did not decay. {usual}")


def add_decay_exclusions(adam: AdamRecord, compiled: Compiled, names: dict[str, str]) -> None:
    """Adds the variables that TensorFlow Addons' stored patterns exclude. `names` has each key's name in TensorFlow."""
    patterns = [
        json_values.as_text(pattern)
        for pattern in json_values.as_list(compiled.config.get("exclude_from_weight_decay"))
    ]
    if not patterns or "weight_decay" not in adam.settings:
        return
    if all(re.fullmatch(r"[\w/]+", pattern) for pattern in patterns) and all(key in names for key in adam.slots):
        excluded = [key for key in adam.slots if any(pattern in names[key] for pattern in patterns)]
        adam.settings["exclude_from_weight_decay"] = excluded
    else:  # a regular expression from a file is not run
        adam.lacks(Topic.DECAY_EXCLUSIONS, f"Variables whose names match {listed(patterns)} did not decay.")


def version_numbers(keras_version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", keras_version)]


def is_standalone_keras(keras_version: str) -> bool:
    """Returns whether the version is from before Keras was part of TensorFlow.

    Keras up to 2.3 had optimizers of its own. TensorFlow's copy of those versions ends in "-tf".
    """
    return bool(keras_version) and version_numbers(keras_version) < [2, 4] and not keras_version.endswith("-tf")


def _correct_clipping(adam: AdamRecord, keras_version: str) -> None:
    settings = adam.settings
    for limit in CLIP_LIMITS:
        if limit in settings and settings[limit] <= 0:  # which meant no clipping
            del settings[limit]
    limits = [limit for limit in CLIP_LIMITS if limit in settings]
    if not (limits and keras_version):
        return
    version = version_numbers(keras_version)
    if is_standalone_keras(keras_version) and "clipnorm" in settings:
        settings["global_clipnorm"] = settings.pop("clipnorm")
        adam.clips_summed_rows = limits == ["clipnorm"]
    if keras_version in ("2.2.4-tf", "2.3.0-tf"):
        adam.lacks(
            Topic.CLIPPING,
            f"The run set {' and '.join(limits)}, but `fit` in TensorFlow 2.0 and 2.1 ignored clipping, and "
            "other versions of TensorFlow write the same file.",
        )
    elif len(limits) > 1 and version < [2, 5]:  # both TensorFlow 2.3 and 2.4 call their Keras 2.4.0
        adam.lacks(
            Topic.GRADIENTS,
            "Keras and TensorFlow up to 2.3 clipped the norm before the value; tfadam clips the value first.",
        )


def _add_keras_options(adam: AdamRecord, compiled: Compiled) -> None:
    adam.keras_options = {key: compiled.config[key] for key in _KERAS_OPTIONS if _is_number(compiled.config.get(key))}
    adam.loss_scale_options = dict(compiled.loss_scale_options)
    if compiled.config.get("use_ema"):
        adam.lacks(Topic.AVERAGES)
    if compiled.batches_per_step > 1:
        adam.lacks(Topic.ACCUMULATION)
