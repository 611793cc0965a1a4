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


def energy(joules: float) -> str:
    """
    >>> energy(0.2513), energy(1234)
    ('251 mJ', '1234 J')
    """
    return duration(joules).replace("s", "J")


def counted(number: int, noun: str) -> str:
    """
    >>> counted(1, "config"), counted(1200, "config")
    ('1 config', '1,200 configs')
    """
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def figure(value: float) -> str:
    """Return a number of the user's with four digits, or all of its whole part.

    >>> figure(0.123456), figure(51234.56)
    ('0.1235', '51,235')
    """
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
