"""The dock widget of the correction loop."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from qtpy import QtWidgets
from qtpy.QtCore import Qt, QTimer
from qtpy.QtGui import QColor, QIcon, QPixmap

from ttafit.core.errors import TtafitError
from ttafit.core.progress import ProgressCallback
from ttafit.plugins.napari.layers import MASK_NAMES, CaseLayers
from ttafit.plugins.napari.path_field import PathField
from ttafit.plugins.napari.session import CaseData, ReviewSession
from ttafit.plugins.napari.worker import BackgroundRunner
from ttafit.reporting.display import get_class_color

_AUTOSAVE_DELAY_MS = 800


class ReviewWidget(QtWidgets.QWidget):
    """Lists the cases in review order, saves the edits of the correction layer, and refits in a worker thread."""

    def __init__(self, napari_viewer: Any) -> None:
        super().__init__()
        self.session: ReviewSession | None = None
        self.case: CaseData | None = None
        self._layers = CaseLayers(napari_viewer)
        self._slice_axis = 0
        self.runner = BackgroundRunner()
        self.runner.progressed.connect(self._show_progress)
        self.runner.finished.connect(self._finish_task)
        self._autosave_timer = QTimer(self)
        self._autosave_timer.setSingleShot(True)
        self._autosave_timer.setInterval(_AUTOSAVE_DELAY_MS)
        self._autosave_timer.timeout.connect(self.save_edits)
        napari_viewer.dims.events.order.connect(self._change_slice_axis)

        self._input_panel, self._review_panel = self._create_input_panel(), self._create_review_panel()
        self.progress_bar = QtWidgets.QProgressBar()
        self.cancel_button = _create_button("Cancel", "Stop the running task", self.runner.cancel)
        self.status = QtWidgets.QPlainTextEdit("Choose a model and a directory of images, then press Open.")
        self.status.setReadOnly(True)
        layout = QtWidgets.QVBoxLayout(self)
        layout.addWidget(self._input_panel)
        layout.addWidget(self._review_panel, 3)
        layout.addLayout(_create_row(self.progress_bar, self.cancel_button))
        layout.addWidget(self.status, 1)
        self._update_controls()

    def _create_input_panel(self) -> QtWidgets.QWidget:
        self.model_field = PathField("a model card, ONNX file or directory", is_directory=False)
        self.images_field = PathField("a directory of images", is_directory=True)
        self.labels_field = PathField("optional: existing labels", is_directory=True)
        self.output_field = PathField("default: IMAGES-review", is_directory=True)
        self.open_button = _create_button("Open", "Predict all cases, and rank them for review", self._open_session)
        panel = QtWidgets.QWidget()
        form = QtWidgets.QFormLayout(panel)
        form.setContentsMargins(0, 0, 0, 0)
        form.addRow("Model", self.model_field)
        form.addRow("Images", self.images_field)
        form.addRow("Labels", self.labels_field)
        form.addRow("Output", self.output_field)
        form.addRow(self.open_button)
        return panel

    def _create_review_panel(self) -> QtWidgets.QWidget:
        self.case_list = QtWidgets.QListWidget()
        self.case_list.currentRowChanged.connect(self._show_case)
        self.reason_label = QtWidgets.QLabel()
        self.reason_label.setTextFormat(Qt.TextFormat.PlainText)
        self.reason_label.setWordWrap(True)
        self.previous_button = _create_button("Previous", "Show the previous case", lambda: self._step_case(-1))
        self.next_button = _create_button("Next", "Show the next case", lambda: self._step_case(1))
        self.mask_buttons = {name: QtWidgets.QRadioButton(name.capitalize()) for name in MASK_NAMES}
        self.mask_buttons["correction"].setChecked(True)
        for button in self.mask_buttons.values():
            button.clicked.connect(self._show_selected_mask)
        self.class_box = QtWidgets.QComboBox()
        self.class_box.activated.connect(self._start_painting)
        self.accept_button = _create_button("Accept case", "Use all slices as a label", self._accept_case)
        self.discard_button = _create_button("Discard edits", "Delete this case's correction", self._discard_edits)
        self.budget_box = QtWidgets.QSpinBox()
        self.budget_box.setRange(0, 10**7)
        self.budget_box.setSingleStep(500)
        self.budget_box.setSpecialValueText("default")
        self.budget_box.setToolTip("The maximum number of model evaluations of a fit")
        self.fit_button = _create_button("Fit", "Fit a policy to the corrections, and predict again", self._fit_policy)
        self.save_button = _create_button("Save masks", "Write the corrected masks and volumes.csv", self._save_masks)
        panel = QtWidgets.QWidget()
        layout = QtWidgets.QVBoxLayout(panel)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.case_list, 1)
        layout.addWidget(self.reason_label)
        layout.addLayout(_create_row(self.previous_button, self.next_button))
        layout.addLayout(_create_row(*self.mask_buttons.values()))
        layout.addLayout(_create_row(QtWidgets.QLabel("Paint with"), self.class_box))
        layout.addLayout(_create_row(self.accept_button, self.discard_button))
        layout.addLayout(_create_row(QtWidgets.QLabel("Budget"), self.budget_box))
        layout.addLayout(_create_row(self.fit_button, self.save_button))
        return panel

    def hideEvent(self, event: Any) -> None:
        self.save_edits()
        super().hideEvent(event)

    def save_edits(self, *, accept_all: bool = False) -> bool:
        """Save the edited slices of the current case, or all of them. Return False if that failed."""
        self._autosave_timer.stop()
        if not (self.session and self.case):
            return True
        try:
            self.session.save_correction(self.case, self._layers.get_correction(), self._slice_axis, accept_all)
        except TtafitError as error:
            self.status.setPlainText(str(error))
            return False
        self._update_case_titles()
        return True

    def _open_session(self) -> None:
        fields = (self.model_field, self.images_field, self.labels_field, self.output_field)
        model, images, labels, output = (field.get_path() for field in fields)
        if not model or not images:
            self.status.setPlainText("Model or Images is empty. Choose a model and a directory of images.")
            return
        output_directory = Path(output or f"{Path(images).resolve()}-review")
        self._start_task(
            lambda progress: ReviewSession(model, images, labels or None, output_directory, progress),
            self._show_session,
        )

    def _fit_policy(self) -> None:
        if session := self.session:
            budget = self.budget_box.value() or None
            self._start_task(
                lambda progress: session.fit_policy(budget, progress), lambda _: self._show_session(session)
            )

    def _save_masks(self) -> None:
        if self.session:
            self._start_task(self.session.save_masks, self.status.setPlainText)

    def _start_task[Result](
        self, function: Callable[[ProgressCallback], Result], on_success: Callable[[Result], None]
    ) -> None:
        if self.save_edits():
            self.runner.start(function, on_success)
            self._show_progress("Starting", 0.0)
            self._update_controls()

    def _show_progress(self, stage: str, fraction: float) -> None:
        self.status.setPlainText(stage)
        self.progress_bar.setValue(round(100 * fraction))

    def _finish_task(self, message: str) -> None:
        self.status.setPlainText(message)
        self._update_controls()

    def _update_controls(self) -> None:
        is_running = self.runner.is_running
        self._input_panel.setEnabled(not is_running)
        self._review_panel.setEnabled(not is_running and self.session is not None)
        self.progress_bar.setVisible(is_running)
        self.cancel_button.setVisible(is_running)
        if self.case:  # The worker reads the correction files.
            self._layers.correction_layer.editable = not is_running

    def _show_session(self, session: ReviewSession) -> None:
        self.case = None
        self.case_list.setCurrentRow(-1)
        self.session = session
        self.class_box.clear()
        for index, name in enumerate(session.class_names):
            swatch = QPixmap(12, 12)
            swatch.fill(QColor(get_class_color(index) if index else "transparent"))
            self.class_box.addItem(QIcon(swatch), name)
        self.class_box.setCurrentIndex(1)
        self.case_list.clear()
        self.case_list.addItems([item.name for item in session.review_items])
        self._update_case_titles()
        self.status.setPlainText(session.describe())
        self._update_controls()
        self.case_list.setCurrentRow(0)

    def _update_case_titles(self) -> None:
        if self.session:
            for row, item in enumerate(self.session.review_items):
                state = "labelled" if self.session.has_label(item.name) else "check" if item.reasons else ""
                self.case_list.item(row).setText(f"{item.quality:.2f}  {item.name}" + (state and f"  ({state})"))

    def _step_case(self, step: int) -> None:
        if 0 <= (row := self.case_list.currentRow() + step) < self.case_list.count():
            self.case_list.setCurrentRow(row)

    def _show_case(self, row: int) -> None:
        if not self.session or row < 0:
            return
        if self.case and not self.save_edits():  # The case stays open, so that its edits are not lost.
            self.case_list.blockSignals(True)
            self.case_list.setCurrentRow([item.name for item in self.session.review_items].index(self.case.name))
            self.case_list.blockSignals(False)
            return
        self.case = None
        item = self.session.review_items[row]
        self.reason_label.setText(item.describe())
        try:
            case = self.session.load_case(item.name)
        except TtafitError as error:
            self._layers.remove_layers()
            self.status.setPlainText(str(error))
            return
        self._layers.show_case(case, len(self.session.class_names))
        self.case = case
        self._slice_axis = self._layers.slice_axis
        layer = self._layers.correction_layer
        layer.selected_label = self.class_box.currentIndex()
        for event in (layer.events.paint, layer.events.set_data):  # Undo and redo emit only `set_data`.
            event.connect(self._schedule_autosave)
        self._show_selected_mask()

    def _schedule_autosave(self) -> None:
        self._autosave_timer.start()

    def _change_slice_axis(self) -> None:
        if self.case:
            self.save_edits()  # Pending edits belong to the previous axis.
            self._slice_axis = self._layers.slice_axis

    def _show_selected_mask(self) -> None:
        if self.case:
            self._layers.show_mask(next(name for name, button in self.mask_buttons.items() if button.isChecked()))

    def _start_painting(self, class_index: int) -> None:
        if self.case:
            self.mask_buttons["correction"].click()
            layer = self._layers.correction_layer
            layer.selected_label, layer.mode = class_index, "paint"

    def _accept_case(self) -> None:
        self.save_edits(accept_all=True)

    def _discard_edits(self) -> None:
        if not (self.session and self.case):
            return
        answer = QtWidgets.QMessageBox.question(self, "Discard edits", "Delete the correction of this case?")
        if answer == QtWidgets.QMessageBox.StandardButton.Yes:
            self.session.delete_correction(self.case.name)
            self.case = None
            self._update_case_titles()
            self._show_case(self.case_list.currentRow())


def _create_button(text: str, tooltip: str, on_click: Callable[[], object]) -> QtWidgets.QPushButton:
    button = QtWidgets.QPushButton(text)
    button.setToolTip(tooltip)
    button.clicked.connect(lambda: on_click())
    return button


def _create_row(*widgets: QtWidgets.QWidget) -> QtWidgets.QHBoxLayout:
    row = QtWidgets.QHBoxLayout()
    for widget in widgets:
        row.addWidget(widget)
    return row
