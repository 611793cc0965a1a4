"""Python runs this at the start of each of a program's processes, since truetune puts its folder on `PYTHONPATH`."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec


def _import_from(name: str, folders: "list[str]") -> None:
    if (spec := PathFinder.find_spec(name, folders)) and spec.loader:
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [each for each in sys.path if os.path.abspath(each) != here]
    _import_from("sitecustomize", sys.path)  # the program's own, which this file hides
    if sys.version_info < (3, 11):  # noqa: UP036  # a program may start any Python
        return
    if "truetune" not in sys.modules:  # by its path, since the program's environment may lack it or have another
        _import_from("truetune", [os.path.abspath(os.path.join(here, "../../../.."))])
    from truetune.integrations.programs.hooks import follow_environment

    follow_environment()


if __name__ == "sitecustomize":
    _start()
