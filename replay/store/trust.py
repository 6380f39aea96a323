"""Sign pickled model code with a per-user key.

File ownership proves nothing: a download passes that test.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import tempfile


def key_path() -> str:
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return os.environ.get("REPLAY_KEY_FILE") or os.path.join(config, "replay", "key")


def _read_key() -> bytes | None:
    try:
        with open(key_path(), "rb") as file:
            key = file.read()
    except OSError:
        return None
    return key if len(key) >= 16 else None


def _create_key() -> None:
    folder = os.path.dirname(os.path.abspath(key_path()))
    os.makedirs(folder, 0o700, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder) as draft:
        draft.write(os.urandom(32).hex().encode())
        draft.flush()
        os.link(draft.name, key_path())  # atomic, and loses cleanly to another rank


def sign(code: bytes) -> str | None:
    """Return the code's signature, or None if no key can be made, as with a read-only home."""
    if _read_key() is None:
        with contextlib.suppress(OSError):
            _create_key()
    key = _read_key()
    return hmac.new(key, code, "sha256").hexdigest() if key else None


def is_signed(code: bytes, signature: str | None) -> bool:
    key = _read_key()
    if key is None or signature is None:
        return False
    expected = hmac.new(key, code, "sha256").hexdigest()
    return hmac.compare_digest(expected.encode(), signature.encode("utf-8", "replace"))
