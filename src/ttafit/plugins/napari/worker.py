"""Runs one function at a time in a worker thread, with progress and cancellation."""

import threading
from collections.abc import Callable
from typing import Any

from qtpy.QtCore import QCoreApplication, QObject, Signal

from ttafit.core.errors import TtafitError
from ttafit.core.progress import ProgressCallback


class CancelledError(Exception):
    """Raised by the progress callback, to stop the function that calls it."""


class BackgroundRunner(QObject):
    """Its signals and the `on_success` callback are delivered on the GUI thread.

    napari's own workers discard a `RuntimeError`, such as `ModelError`, without emitting a signal.
    """

    progressed = Signal(str, float)
    finished = Signal(str)
    """Carries the error message, or "" on success."""
    _returned = Signal(object, object)

    def __init__(self) -> None:
        super().__init__()
        self.is_running = False
        self._cancel_event = threading.Event()
        self._returned.connect(self._deliver_result)
        if application := QCoreApplication.instance():
            application.aboutToQuit.connect(self.cancel)

    def start[Result](
        self, function: Callable[[ProgressCallback], Result], on_success: Callable[[Result], None]
    ) -> None:
        """Call `function` with a progress callback in a worker thread, and then `on_success` with its result."""
        self.is_running = True
        self._cancel_event.clear()
        threading.Thread(target=self._run_function, args=(function, on_success), name="ttafit-napari").start()

    def cancel(self) -> None:
        """Stop the function at its next progress report."""
        self._cancel_event.set()

    def _run_function(self, function: Callable[[ProgressCallback], object], on_success: object) -> None:
        try:
            result = function(self._report_progress)
        except Exception as error:
            result = error
        self._returned.emit(result, on_success)

    def _report_progress(self, stage: str, fraction: float) -> None:
        if self._cancel_event.is_set():
            raise CancelledError("Cancelled.")
        self.progressed.emit(stage, fraction)

    def _deliver_result(self, result: object, on_success: Callable[[Any], None]) -> None:
        self.is_running = False
        if not isinstance(result, Exception):
            self.finished.emit("")
            on_success(result)
            return
        self.finished.emit(str(result) or type(result).__name__)
        if not isinstance(result, TtafitError | CancelledError | OSError):
            raise result  # napari shows the traceback of an unexpected error.
