"""Front ends inside other frameworks."""
