"""The body of a function. It is collected one operation at a time, then joined into lines, and named last."""

import ast
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tfadam._source.text import lines
from tfadam._source.text.literals import Code
from tfadam._source.text.names import Namespace

_VARIABLE = re.compile(r"(?<![\w.])_v\d+\b")  # as it is written until it has a name
_SHORT_NAMES = ("x", "y", "z")
_LONGEST_SHORT_LIFE = 8  # lines
_MOST_IN_A_LINE = 4  # operations
_ROOM_FOR_AN_EXPRESSION = 96  # characters


@dataclass(eq=False)
class _Step:
    targets: str  # the left side of an assignment; empty for the `return`
    expression: str
    remark: str = ""  # which its line always has
    aside: str = ""  # which its line has if there is no remark, and if the line before had another
    is_major: bool = False  # a line has at most one of these
    operations: int = 1  # leaving out those before the major one
    leads: bool = False  # whether it belongs to the step after it, as a padding does
    condition: str = ""  # of an early return

    @property
    def defined(self) -> list[str]:
        return _VARIABLE.findall(self.targets)

    @property
    def used(self) -> list[str]:
        return _VARIABLE.findall(self.expression)


class Body:
    def __init__(self, reserved: Collection[str], depth: int) -> None:
        self._names = Namespace([*reserved, *_SHORT_NAMES])
        self._depth = depth
        self._steps: list[_Step] = []
        self._hints: dict[str, str] = {}
        self._fixed: dict[str, str] = {}  # the names of the parameters
        self._lasting: set[str] = set()
        self._by_expression: dict[str, Code] = {}

    def variable(self, hint: str, keeps_its_name: bool = False) -> Code:
        """Returns a new variable. It is called `x` or the like if it is soon used up, and by its hint otherwise."""
        variable = Code(f"_v{len(self._hints)}")
        self._hints[variable] = hint
        if keeps_its_name:
            self._lasting.add(variable)
        return variable

    def parameter(self, name: str) -> Code:
        variable = self.variable(name)
        is_short = name in _SHORT_NAMES and name not in self._fixed.values()
        self._fixed[variable] = name if is_short else self._names.new(name)
        return variable

    @property
    def parameters(self) -> list[str]:
        return list(self._fixed.values())

    def assign(
        self,
        targets: str,
        expression: str,
        remark: str = "",
        aside: str = "",
        is_major: bool = False,
        leads: bool = False,
    ) -> None:
        self._steps.append(_Step(targets, expression, remark, aside, is_major, leads=leads))

    def once(self, expression: str, like: str) -> Code:
        """Returns a variable for an expression without side effects, named after the variable `like`."""
        if expression not in self._by_expression:
            variable = self.variable(self._hints.get(like, "x"), keeps_its_name=like in self._lasting)
            self._by_expression[expression] = variable
            self.assign(variable, expression)
        return self._by_expression[expression]

    def return_if(self, condition: str, result: str) -> None:
        self._steps.append(_Step("", result, is_major=True, condition=condition))

    def finish(self, result: str, is_major: bool = False) -> list[str]:
        """Returns the lines, the last of which returns `result`."""
        last = _Step("", result, is_major=is_major, operations=0)
        steps = self._joined(_without_unused([*self._steps, last]))
        names = self._named(steps)
        written, latest_aside = [], ""
        for step in steps:
            targets, expression = (
                _VARIABLE.sub(lambda found: names.get(found[0], "_"), each) for each in (step.targets, step.expression)
            )
            start = f"{targets.replace('(_, _)', '_')} = " if targets else "return "
            if step.condition:
                written += [
                    f"if {step.condition}:",
                    *lines.indented(lines.statement(start, expression, self._depth + 1)),
                ]
                continue
            aside = step.aside if step.aside != latest_aside else ""
            has_room = lines.fits(f"{start}{expression}  # {aside}", self._depth)
            latest_aside = step.aside if aside and has_room and not step.remark else latest_aside
            written += lines.statement(start, expression, self._depth, step.remark or aside * has_room)
        return written

    def _joined(self, steps: Sequence[_Step]) -> list[_Step]:
        """Moves each value that is used once into its user, for as long as that gives a line which is easy to read."""
        uses = Counter(variable for step in steps for variable in step.used)
        joined: list[_Step] = []
        for step in steps:
            passes_a_major_one = False  # layers that keep statistics or states must run in their order
            for earlier in joined[:-_LONGEST_SHORT_LIFE:-1]:
                is_for_this = uses[earlier.targets] == 1 and earlier.targets in step.used
                if is_for_this and not (passes_a_major_one and earlier.is_major) and self._takes_in(step, earlier):
                    joined.remove(earlier)
                else:
                    passes_a_major_one |= earlier.is_major
            joined.append(step)
        return joined

    def _takes_in(self, user: _Step, step: _Step) -> bool:
        is_only_returned = user.expression == step.targets
        if user.condition or (user.is_major and step.is_major) or (user.remark and step.remark):
            return False
        if user.is_major or user.leads:
            has_room = step.operations == 1 and not step.is_major
        else:
            has_room = user.operations + step.operations <= _MOST_IN_A_LINE
        if not is_only_returned and (step.remark or not has_room):
            return False
        expression = _substituted(user.expression, step.targets, step.expression)
        length = len(_VARIABLE.sub(lambda found: self._likely_name(found[0]), expression))
        if length > _ROOM_FOR_AN_EXPRESSION and not is_only_returned:
            return False
        user.expression = expression
        user.remark = user.remark or step.remark
        user.operations += 0 if user.is_major else step.operations
        user.is_major |= step.is_major
        return True

    def _likely_name(self, variable: str) -> str:
        hint = self._hints[variable]
        return hint if variable in self._lasting or variable in self._fixed else hint[:12]

    def _named(self, steps: Sequence[_Step]) -> dict[str, str]:
        """Names the variables that are used. A name serves again once its value is no longer needed."""
        last_use = {variable: number for number, step in enumerate(steps) for variable in step.used}
        names = dict(self._fixed)
        holders = {name: variable for variable, name in names.items()}
        by_hint = {self._hints[variable]: name for variable, name in names.items()}
        for number, step in enumerate(steps):
            for variable in (each for each in step.defined if each in last_use):
                hint = self._hints[variable]
                is_short_lived = last_use[variable] - number <= _LONGEST_SHORT_LIFE and variable not in self._lasting
                wanted = [*(_SHORT_NAMES if is_short_lived else ()), *filter(None, [by_hint.get(hint)])]
                free = [name for name in wanted if last_use.get(holders.get(name, ""), 0) <= number]
                names[variable] = free[0] if free else self._names.new("value" if hint in _SHORT_NAMES else hint)
                holders[names[variable]] = variable
                if names[variable] not in _SHORT_NAMES:
                    by_hint[hint] = names[variable]
        return names


def _without_unused(steps: Sequence[_Step]) -> list[_Step]:
    kept: list[_Step] = []
    needed: set[str] = set()
    for step in reversed(steps):
        if not step.defined or not needed.isdisjoint(step.defined):
            kept.append(step)
            needed.update(step.used)
    return kept[::-1]


def _substituted(expression: str, variable: str, value: str) -> str:
    """Puts a value in the place of its variable, in parentheses only where they change the meaning."""
    before, after = re.split(rf"(?<![\w.]){variable}\b", expression)
    bare, enclosed = f"{before}{value}{after}", f"{before}({value}){after}"
    if value[-1].isdigit() and after.startswith(".") and not _VARIABLE.fullmatch(value):  # the dot would join a number
        return enclosed
    return bare if ast.dump(ast.parse(bare)) == ast.dump(ast.parse(enclosed)) else enclosed
