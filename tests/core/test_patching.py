"""`replaced` leaves no trace."""

from types import ModuleType

import pytest

from truetune.core.patching import replaced


class Base:
    shared = "base"

    @staticmethod
    def fixed():
        return "fixed"

    @classmethod
    def named(cls):
        return cls.__name__

    def method(self):
        return "method"


class Derived(Base):
    pass


@pytest.mark.parametrize("name", ["shared", "fixed", "named", "method", "absent"])
@pytest.mark.parametrize(
    "owner", [Base, Derived, Derived(), ModuleType("module")], ids=lambda each: type(each).__name__
)
def test_the_owner_is_as_it_was_even_after_an_error(owner, name):
    before = dict(vars(owner))

    with pytest.raises(KeyError), replaced(owner, name, 7):
        assert getattr(owner, name) == 7
        raise KeyError

    assert dict(vars(owner)) == before


def test_slots_and_properties_get_their_values_back():
    class Slotted:
        __slots__ = ("full", "empty")  # noqa: RUF023
        twice = property(lambda self: 2 * self.full, lambda self, value: setattr(self, "full", value // 2))

    owner = Slotted()
    owner.full = 1

    with replaced(owner, "twice", 10), replaced(owner, "empty", 3):
        assert (owner.full, owner.empty) == (5, 3)

    assert owner.full == 1 and not hasattr(owner, "empty")
