"""Numbers as people read them."""


def duration(seconds: float) -> str:
    """Return a time with three digits and the unit that suits it.

    >>> duration(0.000604), duration(2.5), duration(1234)
    ('604 µs', '2.5 s', '1234 s')
    """
    for unit, scale in (("ns", 1e9), ("µs", 1e6), ("ms", 1e3), ("s", 1)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.0f} s"
