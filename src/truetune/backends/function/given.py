"""The arguments of one call of a Python function, made anew over the runner's memory."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from truetune.cases.arrays import library_of
from truetune.cases.libraries import lend
from truetune.cases.trees import Leaf, Tree, arrays_in
from truetune.core.arguments import Case, Scalar
from truetune.core.memory import Region


@dataclass
class Given:
    arguments: dict[str, Any] = field(default_factory=dict)
    arrays: dict[str, Any] = field(default_factory=dict)  # by name, or by their path in an argument
    trees: list[str] = field(default_factory=list)  # the arguments that hold arrays

    @staticmethod
    def on(
        regions: Mapping[str, Region], case: Case, gpu: int | None, convert: Callable[[Any], Any] = lambda array: array
    ) -> "Given":
        """Return a case's arguments over `regions`.

        Arrays with the same memory, layout and library become one object, as they may well be for the caller.
        """
        given, alike = Given(), dict[Any, Any]()
        for array in case.arrays:
            key = array.within or array.name, array.layout, array.origin
            if key not in alike:
                alike[key] = convert(lend(regions[array.name], array.layout, array.origin, gpu))
            given.arguments[array.name] = given.arrays[array.name] = alike[key]
        for each in case.arguments:
            if isinstance(each, Scalar) and isinstance(each.value, Tree):
                given.arguments[each.name] = each.value.filled(each.name, given._for_leaf)
                given.trees.append(each.name)
            elif isinstance(each, Scalar):
                given.arguments[each.name] = each.value
        order = (each.name for each in case.arguments if each.name in given.arguments)
        given.arguments = {name: given.arguments[name] for name in order}
        return given

    def _for_leaf(self, leaf: Leaf) -> Any:
        array = self.arguments.pop(leaf.name)
        if leaf.is_parameter:
            array = self.arrays[leaf.name] = sys.modules["torch"].nn.Parameter(array, array.requires_grad)
        return array

    def can_be_refilled(self) -> bool:
        """Return whether a caller could give these objects new values, and pass them again."""
        return (
            bool(self.arrays) and not self.put_in() and all(library_of(each) != "jax" for each in self.arrays.values())
        )

    def put_in(self) -> dict[str, Any]:
        """Return the arrays that are new in the containers, by path. A private attribute is taken for a cache."""
        lent, found = set(map(id, self.arrays.values())), {}
        for name in self.trees:
            for path, (array, *_) in arrays_in(name, self.arguments[name]).items():
                is_replaced = path in self.arrays and array is not self.arrays[path]
                is_added = path not in self.arrays and id(array) not in lent and "._" not in path
                if is_replaced or is_added:
                    found[path] = array
        return found
