"""Read a crash log, without torch.

Data flows one way: files → source → numbering → exports → blocks → order → cleaning
→ sieve → statements → evidence → conclusion.
"""

from .explanation import Explanation
from .reading import explain_bytes, explain_paths, explain_stream

__all__ = ["Explanation", "explain_bytes", "explain_paths", "explain_stream"]
