"""One class of the written model while it grows: its attributes, and the lines of its `__init__`."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tfadam._model import Layer, Node, Weight, Wiring, ops
from tfadam._source.definitions import NAME, Definitions
from tfadam._source.parameters import Parameter
from tfadam._source.tensors import NotWrittenError
from tfadam._source.text import lines
from tfadam._source.text.literals import Code, shown
from tfadam._source.text.names import Namespace, identifier
from tfadam._source.training import initializers

# What every nn.Module has, and what the written ones add.
TAKEN_ATTRIBUTES = (
    "T_destination", "add_module", "apply", "bfloat16", "buffers", "call_super_init", "children", "compile", "cpu",
    "cuda", "double", "dump_patches", "eval", "extra_repr", "float", "forward", "get_buffer", "get_extra_state",
    "get_parameter", "get_submodule", "half", "ipu", "load_state_dict", "modules", "mtia", "named_buffers",
    "named_children", "named_modules", "named_parameters", "parameters", "register_backward_hook", "register_buffer",
    "register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook",
    "register_full_backward_pre_hook", "register_load_state_dict_post_hook", "register_load_state_dict_pre_hook",
    "register_module", "register_parameter", "register_state_dict_post_hook", "register_state_dict_pre_hook",
    "requires_grad_", "set_extra_state", "set_submodule", "share_memory", "state_dict", "to", "to_empty", "train",
    "training", "type", "xpu", "zero_grad", "penalty", "constrain", "reset_states",
)  # fmt: skip


class Stub(NamedTuple):
    layer: str  # its stored name
    class_name: str
    reason: str


@dataclass
class Findings:
    """What all classes of one file share. Names of attributes start from the outermost model."""

    ends: Sequence[Node]  # the outputs, and what else the loss needs
    has_sparse_tables: bool
    definitions: Definitions = field(default_factory=Definitions)
    parameters: list[Parameter] = field(default_factory=list)
    attribute_of: dict[Weight, str] = field(default_factory=dict)  # the module that holds it
    states: list[str] = field(default_factory=list)  # of stateful layers
    stubs: list[Stub] = field(default_factory=list)
    of_stubs: set[Weight] = field(default_factory=set)
    not_initialized: list[str] = field(default_factory=list)  # stored names of layers

    def __post_init__(self) -> None:
        self.wiring = Wiring(self.ends)
        self.has_opaque_layers = any(isinstance(node.op, ops.Opaque) for node in self.wiring.nodes)
        self.calls: dict[Hashable, list[Node]] = defaultdict(list)  # of each layer with weights
        for node in self.wiring.nodes:
            self.calls[tuple(node.layer.weights.values())].append(node)


class Module(NamedTuple):
    """What a layer is in torch."""

    constructor: str
    parameters: Sequence[Parameter] = ()
    remark: str = ""
    setup: Sequence[str] = ()  # statements on `layer`, after its initializers
    kind: str = ""  # names the function that starts it; by default its first initializer does


@dataclass
class _Attribute:
    name: str
    constructor: str
    value: str
    remark: str = ""
    weights: Sequence[Weight] = ()
    is_a_buffer: bool = False

    @property
    def is_frozen(self) -> bool:
        return bool(self.weights) and not any(each.trainable for each in self.weights)


class ModelClass:
    def __init__(self, name: str, path: tuple[str, ...], prefix: str, findings: Findings) -> None:
        self.name = name
        self.path = path
        self.prefix = prefix  # such as "encoder."
        self.findings = findings
        self.inner: dict[str, tuple[Code, ModelClass]] = {}  # by stored name
        self.methods: dict[str, list[str]] = {}
        self.names = Namespace(TAKEN_ATTRIBUTES)
        self._attributes: dict[Hashable, _Attribute] = {}
        self._further_lines: list[str] = []

    def _new_attribute(self, layer: Layer, suffix: str) -> str:
        words = [*layer.path[len(self.path) :], layer.part, suffix]
        return self.names.new(identifier("_".join(filter(None, words)), "layer"))

    def module(self, layer: Layer, module: Module, suffix: str = "") -> Code:
        """Returns the attribute for a layer. Further calls of the layer get the same one."""
        weights = tuple(layer.weights.values())
        key = weights or (layer.path, layer.part, suffix, module.constructor)
        if key not in self._attributes:
            name = self._new_attribute(layer, suffix)
            parameters = [each for each in module.parameters if not each.is_a_statistic]
            self._attributes[key] = attribute = _Attribute(
                name, module.constructor, self._initialized(module), module.remark, [x.weight for x in parameters]
            )
            if unknown := [each.weight.initializer for each in parameters if not initializers.is_known(each)]:
                attribute.remark = f"Keras started it by {shown(unknown[0] and unknown[0].name)}, and this does not"
                self.findings.not_initialized.append(layer.name)
            frozen = [each for each in parameters if not (each.weight.trainable or attribute.is_frozen)]
            names = dict.fromkeys(each.inside(name).name.partition("[")[0] for each in frozen)
            self._further_lines += [f"self.{each}.requires_grad_(False)" for each in names]
            self.findings.parameters += [each.inside(self.prefix + name) for each in parameters]
            self.findings.attribute_of |= dict.fromkeys(weights, self.prefix + name)
        elif self._attributes[key].constructor != module.constructor:
            raise NotWrittenError("its calls need different modules in torch")
        return Code(f"self.{self._attributes[key].name}")

    def _initialized(self, module: Module) -> str:
        statements = [*initializers.statements(module.parameters), *module.setup]
        if not statements:
            return module.constructor
        first = next((each.weight.initializer for each in module.parameters), None)
        if not module.kind and statements[1:] in ([], ["nn.init.zeros_(layer.bias)"]):  # one serves with and without
            statements[1:] = ["if layer.bias is not None:", "    nn.init.zeros_(layer.bias)"]
        name = f"init_{module.kind}" if module.kind or not first else identifier(first.name, "init")
        function = [f"def {NAME}(layer):", *lines.indented([*statements, "return layer"])]
        return f"{self.findings.definitions.define(name, function)}({module.constructor})"

    def buffer(self, layer: Layer, value: str, suffix: str) -> Code:
        """Returns the attribute for a constant, which is to move with the model."""
        key = layer.path, suffix, value
        if key not in self._attributes:
            self._attributes[key] = _Attribute(self._new_attribute(layer, suffix), value, value, is_a_buffer=True)
        return Code(f"self.{self._attributes[key].name}")

    def state(self, layer: Layer) -> Code:
        key = layer.path, layer.part, "state"
        if key not in self._attributes:
            name = self._new_attribute(layer, "state")
            self._attributes[key] = _Attribute(name, "None", "None", "kept from batch to batch")
            self.findings.states.append(self.prefix + name)
        return Code(f"self.{self._attributes[key].name}")

    def inner_model(self, stored_name: str, class_name: str) -> tuple[Code, "ModelClass"]:
        if stored_name not in self.inner:
            name, class_name = (
                self.names.new(identifier(stored_name, "model")),
                self.findings.definitions.new_name(class_name),
            )
            self._attributes[stored_name] = _Attribute(name, "", f"{class_name}()")
            inner = ModelClass(class_name, (*self.path, stored_name), f"{self.prefix}{name}.", self.findings)
            self.inner[stored_name] = Code(f"self.{name}"), inner
        return self.inner[stored_name]

    def with_those_inside(self) -> list["ModelClass"]:
        return [self, *(each for _, inner in self.inner.values() for each in inner.with_those_inside())]

    def source(self, last_of_init: Sequence[str] = ()) -> list[str]:
        of_init = [*self._init(), *last_of_init]
        methods = [["def __init__(self):", *lines.indented(["super().__init__()", *of_init])]] if of_init else []
        methods += self.methods.values()
        body = [line for method in methods for line in ("", *method)][1:]
        return [f"class {self.name}(nn.Module):", *lines.indented(body)]

    def _init(self) -> list[str]:
        with_weights = [each for each in self._attributes.values() if each.weights]
        is_all_frozen = len(with_weights) > 1 and not self.inner and all(each.is_frozen for each in with_weights)
        written, remarks = [], set()
        for each in self._attributes.values():
            if each.is_a_buffer:
                written += lines.statement(
                    "", f'self.register_buffer("{each.name}", {each.value}, persistent=False)', 2
                )
                continue
            start, freezing = f"self.{each.name} = ", ".requires_grad_(False)" * (each.is_frozen and not is_all_frozen)
            remark = "" if each.remark in remarks else each.remark  # once is enough
            remarks.add(each.remark)
            if lines.fits(start + each.value + freezing, 2) or not freezing:
                written += lines.statement(start, each.value + freezing, 2, remark)
            else:
                written += [*lines.statement(start, each.value, 2, remark), f"self.{each.name}{freezing}"]
        freezing_all = ["self.requires_grad_(False)  # the run did not train these"] if is_all_frozen else []
        return [*written, *self._further_lines, *freezing_all]
