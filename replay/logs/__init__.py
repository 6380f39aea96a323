"""Read a crash log, without torch.

Data flows one way: source → exports → cleaning → statements → evidence → conclusion.
`reading.py` joins these steps, and `evidence.py` describes the method.
"""

from .explanation import Explanation
from .reading import explain_bytes, explain_paths, explain_stream

__all__ = ["Explanation", "explain_bytes", "explain_paths", "explain_stream"]
