"""The Model Context Protocol, through which coding agents call tools."""
