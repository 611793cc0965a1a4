"""`truetune mcp`."""

from importlib.util import find_spec

from truetune.core.errors import InputError


def mcp() -> None:
    """Offer compare and tune to a coding agent, over standard input and output."""
    if not (find_spec("mcp") and find_spec("mcp.server") and find_spec("mcp.server.mcpserver")):
        raise InputError("this needs release 2 of the mcp package: pip install 'truetune[mcp]'.")
    from truetune.integrations.mcp.server import serve

    serve()
