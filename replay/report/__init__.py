"""Views of a result: terminal, HTML and a standalone script."""
