"""Read a crash log, with the standard library only.

Data flows one way: source → blocks → sieve → statements → evidence → explanation.
"""

from .explanation import Explanation, explain_bytes, explain_stream

__all__ = ["Explanation", "explain_bytes", "explain_stream"]
