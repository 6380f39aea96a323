"""The process in which model code runs, so that its crash or hang does not end the report."""

from __future__ import annotations

import gc
import os
import threading
import time
import traceback
import warnings
from multiprocessing.connection import Connection

from ..errors import ReplayError
from .protocol import InternalError


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def serve(descriptor: int, trusted: bool) -> None:
    """Answer the requests that arrive on ``descriptor``, until the client closes it or dies."""
    threading.Thread(target=_exit_with, args=(os.getppid(),), daemon=True).start()
    warnings.simplefilter("ignore")
    gc.disable()  # imports make millions of objects and no garbage
    connection = Connection(descriptor)
    from .replayer import Replayer

    gc.freeze()
    gc.set_threshold(200_000, 20, 100)
    gc.enable()
    replayer = Replayer(trusted)
    while True:
        try:
            request = connection.recv()
        except EOFError:
            os._exit(0)
        try:
            connection.send(replayer.answer(request))
        except ReplayError as error:
            connection.send(error)
        except Exception:
            connection.send(InternalError(traceback.format_exc()))
