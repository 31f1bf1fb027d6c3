"""Python's own rules: literals, identifiers, statements and lines. Nothing here knows of models."""
