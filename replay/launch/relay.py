"""Pass the job's stderr on unchanged, and keep a bounded part of it."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import re
import select
import signal
import subprocess
import termios
import threading
import tty

from ..store.format import STOPPED_WARNING

_TAIL_BYTES = 256 << 10
_NOTABLE = (b"Assertion `", b"device-side assert", b"CUDA_KERNEL_ASSERT", STOPPED_WARNING.encode())
_NOTABLE_LINES = 16  # of each sort
_MOST_READS_AFTER_EXIT = 256


class Tail:
    """The end of a stream, and its first lines about an assert, which tracebacks would push out."""

    def __init__(self) -> None:
        self._tail = bytearray()
        self._early: dict[bytes, list[bytes]] = {marker: [] for marker in _NOTABLE}

    def add(self, data: bytes) -> None:
        self._tail += data
        if len(self._tail) > 2 * _TAIL_BYTES:
            cut = self._tail.find(b"\n", -_TAIL_BYTES) + 1 or len(self._tail) - _TAIL_BYTES
            dropped = bytes(self._tail[:cut])
            del self._tail[:cut]
            for marker, kept in self._early.items():
                if len(kept) < _NOTABLE_LINES and marker in dropped:
                    lines = [line for line in re.split(rb"[\r\n]", dropped) if marker in line]
                    kept += [line[-2000:] for line in lines[: _NOTABLE_LINES - len(kept)]]

    def text(self) -> bytes:
        early = [line for lines in self._early.values() for line in lines]
        return b"\n".join([*early, bytes(self._tail)])


def _same_file(first: int, second: int) -> bool:
    try:
        return os.path.samestat(os.fstat(first), os.fstat(second))
    except OSError:
        return False


class Relay:
    """A stream for the job's stderr, which a thread copies to our own and to `tail`.

    It is a pipe or, where stderr is a terminal, a pseudo-terminal, so that progress bars and
    colours stay as they were. ``stdout`` and ``stderr`` are the streams to give the job. None
    leaves it our own, as when no pipe or thread is to be had.
    """

    def __init__(self) -> None:
        self.tail = Tail()
        self.stdout: int | None = None
        self.stderr: int | None = None
        self._thread = threading.Thread(target=self._copy, daemon=True)
        with contextlib.suppress(OSError, RuntimeError, termios.error):
            self._open()

    def _open(self) -> None:
        if os.isatty(2):
            self._source, sink = os.openpty()
            tty.setraw(sink)  # the real terminal translates line ends
            self._resize()
            signal.signal(signal.SIGWINCH, lambda *_: self._resize())
        else:
            self._source, sink = os.pipe()
        self._finished, self._finish = os.pipe()
        self._thread.start()
        self.stderr = sink
        if _same_file(1, 2):  # both must take one route, or their order would change
            self.stdout = sink

    def _resize(self) -> None:
        with contextlib.suppress(OSError):
            size = fcntl.ioctl(2, termios.TIOCGWINSZ, bytes(8))
            fcntl.ioctl(self._source, termios.TIOCSWINSZ, size)

    def handed_over(self) -> None:
        """Close our end of the stream, now that the job has it."""
        if self.stderr is not None:
            os.close(self.stderr)

    def finish(self) -> None:
        """Copy what is left, now that the job has ended."""
        if self._thread.is_alive():
            os.write(self._finish, b"x")
            self._thread.join()

    def _copy(self) -> None:
        reads_after_exit = 0
        while True:
            if self._finished in select.select([self._source, self._finished], [], [])[0]:
                reads_after_exit += 1
            is_idle = reads_after_exit and not select.select([self._source], [], [], 0.05)[0]
            if is_idle or reads_after_exit > _MOST_READS_AFTER_EXIT:
                # Something that the job left running still holds the stream, and must not lose it
                # when we exit.
                with contextlib.suppress(OSError):
                    subprocess.Popen(
                        ["cat"], stdin=self._source, stdout=2, stderr=subprocess.DEVNULL
                    )
                break
            try:
                data = os.read(self._source, 1 << 16)
            except OSError:  # a pseudo-terminal's way to say that it has ended
                break
            self.tail.add(data)
            if not data or not _forward(data):
                break
        os.close(self._source)


def _forward(data: bytes) -> bool:
    """Write to our stderr. Returns False once nobody reads it, which the job must learn too."""
    while data:
        try:
            data = data[os.write(2, data) :]
        except BlockingIOError:
            select.select([], [2], [])
        except OSError as error:
            return error.errno != errno.EPIPE
    return True
