"""Runs the integer PTX of a one-thread kernel, so that a twin's logic is tested with no GPU. An instruction is 1 ns."""

import operator
import re

ARITHMETIC = {
    "mov": lambda a: a,
    "cvt": lambda a: a,
    "activemask": lambda: 1,
    "vote": lambda a, mask: a,
    "bar": lambda name, a: a,
    "add": operator.add,
    "sub": operator.sub,
    "or": operator.or_,
    "shr": operator.rshift,
    "min": min,
    "max": max,
    "mad": lambda a, b, c: a * b + c,
}
BOOT_NS = 10**18


def run(ptx, limit_ns, most_ns, start_ns=0):
    """Return the registers, the deadline's words and the time taken, which is `most_ns` if it did not end."""
    body = re.sub(r"\.reg [^;]*;", "", ptx[ptx.index("{") + 1 : ptx.rindex("}")])
    lines = [line.strip() for line in re.findall(r"[^;:]+:|[^;:]+(?=;)", body)]
    program = [re.findall(r"[^\s,]+", line) for line in lines]
    registers = {"%tid.x": 0, "%tid.y": 0, "%tid.z": 0}
    words = {"[truetune_deadline]": limit_ns, "[truetune_deadline+8]": start_ns, "[truetune_deadline+16]": 0}

    def read(name, kind="u64"):
        if name[0] == "!":
            return not registers[name[1:]]
        value = int(name) if re.fullmatch(r"-?\d+", name) else (words if name[0] == "[" else registers)[name]
        size = 2 if kind == "pred" else 2 ** int(kind[1:])
        return (value + size // 2) % size - size // 2 if kind[0] == "s" else value % size

    position = 0
    for elapsed_ns in range(most_ns):
        registers["%globaltimer"] = BOOT_NS + elapsed_ns
        line, position = program[position], position + 1
        if line[0][-1] == ":" or (line[0][0] == "@" and not read(line[0][1:])):
            continue
        opcode, *operands = line[1:] if line[0][0] == "@" else line
        verb, *qualifiers = opcode.split(".")
        if verb in ("exit", "ret"):
            return registers, list(words.values()), elapsed_ns
        if verb == "bra":
            position = lines.index(f"{operands[0]}:")
        elif verb != "membar":
            target, values = operands[0], [read(name, qualifiers[-1]) for name in operands[1:]]
            if verb == "setp":
                result = getattr(operator, qualifiers[0])(*values[:2]) and all(values[2:])
            elif verb == "atom":
                result = values[0]
                words[operands[1]] = values[2] if result == values[1] else result
            else:
                result = values[0] if verb in ("ld", "st") else ARITHMETIC[verb](*values)
            (words if verb == "st" else registers)[target] = int(result) % 2 ** (64 if "64" in opcode else 32)
    return registers, list(words.values()), most_ns
