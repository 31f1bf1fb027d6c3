"""The Keras optimizers of TensorFlow 2.0 to 2.10, in a checkpoint that has their variables."""

from collections.abc import Mapping

from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._optimizers import classes
from tfadam.checkpoint._optimizers.classes import Rule
from tfadam.checkpoint._optimizers.inventory import Inventory, SlotKeys, Topic
from tfadam.checkpoint._optimizers.keras import optimizer_config
from tfadam.checkpoint._optimizers.keras.optimizer_config import Compiled

_ADAMS_VARIABLES = {"iter", "learning_rate", "beta_1", "beta_2", "decay"}
_SETTING_OF_VARIABLE = {
    "learning_rate": "learning_rate",
    "beta_1": "beta1",
    "beta_2": "beta2",
    "weight_decay": "weight_decay",
}


def find(
    source: Source,
    name: str,
    class_name: str,
    scalars: Mapping[str, str],
    slots: Mapping[str, Mapping[str, str]],
    compiled: Compiled | None = None,
) -> Inventory:
    """Returns the inventory of one such optimizer, Adam or not.

    `scalars` has the keys of its own variables by name, and `slots` those of each variable's slots. `compiled`
    is its configuration, if a SavedModel has one.
    """
    rule = compiled.rule if compiled else classes.rule_of(class_name)
    has_adams_slots = all(kinds.keys() - {"vhat"} == {"m", "v"} for kinds in slots.values())
    has_only_adams_variables = scalars.keys() <= _ADAMS_VARIABLES
    if (
        rule is Rule.OTHER
        or not has_adams_slots
        or "beta_2" not in scalars
        or not (rule is Rule.ADAM or has_only_adams_variables)
    ):
        return Inventory.of_another_rule(class_name or name)

    config = {variable: source.number(key) for variable, key in scalars.items() if variable != "iter"}
    if any("vhat" in kinds for kinds in slots.values()):
        config["amsgrad"] = True
    if compiled:
        described = compiled._replace(config=compiled.config | config)
    else:
        described = Compiled(class_name if rule is Rule.ADAM else "Adam", config)
    adam = optimizer_config.new_record(name, described, "keras-legacy", source.keras_version)
    adam.setting_keys = {setting: scalars[own] for own, setting in _SETTING_OF_VARIABLE.items() if own in scalars}
    adam.slots = {variable: SlotKeys(kinds["m"], kinds["v"], kinds.get("vhat")) for variable, kinds in slots.items()}
    if "iter" in scalars:
        adam.counter = scalars["iter"]
        adam.step = source.count(adam.counter)
    if "learning_rate" not in adam.settings:
        adam.lacks(Topic.RATE, "The learning rate came from a schedule or a function, which is not stored.")
    is_noted = Topic.DECAY_EXCLUSIONS in adam.unsupported
    if "weight_decay" in adam.settings and not is_noted and "exclude_from_weight_decay" not in described.config:
        adam.lacks(Topic.DECAY_EXCLUSIONS)
    elif classes.plain(class_name) == "adamw" and "weight_decay" not in described.config:
        adam.lacks(Topic.DECAY, "The weight decay came from a schedule or a function, which is not stored.")
    return Inventory.of_adam(adam, is_named_adam=rule is Rule.ADAM)
