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
    """Return an energy with three digits and the unit that suits it.

    >>> energy(0.2513), energy(1234)
    ('251 mJ', '1234 J')
    """
    return duration(joules).replace("s", "J")


def sized(size: float) -> str:
    """Return a number of bytes with three digits and a decimal unit.

    >>> sized(96), sized(24_160), sized(4.3e12)
    ('96 B', '24.2 KB', '4.3 TB')
    """
    for unit, scale in (("B", 1), ("KB", 1e3), ("MB", 1e6), ("GB", 1e9)):
        if size / scale < 999.5:
            return f"{size / scale:.3g} {unit}"
    return f"{size / 1e12:.3g} TB"


def many(count: float) -> str:
    """Return a count, in words from a million on.

    >>> many(1234), many(1.374e11)
    ('1,234', '137 billion')
    """
    for word, scale in (("trillion", 1e12), ("billion", 1e9), ("million", 1e6)):
        if count >= scale:
            return f"{float(f'{count / scale:.3g}'):,g} {word}"
    return f"{count:,.0f}"


def counted(number: int, noun: str) -> str:
    """Return a number with its noun, in the plural if need be.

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
