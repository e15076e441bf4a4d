"""A text field with a file dialog."""

from pathlib import Path

from qtpy import QtWidgets


class PathField(QtWidgets.QWidget):
    """Holds plain text, so that a model may also be a URL or a name such as "pages"."""

    def __init__(self, placeholder: str, *, is_directory: bool) -> None:
        super().__init__()
        self._is_directory = is_directory
        self.line_edit = QtWidgets.QLineEdit()
        self.line_edit.setPlaceholderText(placeholder)
        button = QtWidgets.QPushButton("Browse")
        button.clicked.connect(self._browse_path)
        layout = QtWidgets.QHBoxLayout(self)
        layout.setContentsMargins(0, 0, 0, 0)
        layout.addWidget(self.line_edit)
        layout.addWidget(button)

    def get_path(self) -> str:
        text = self.line_edit.text().strip()
        return str(Path(text).expanduser()) if text.startswith("~") else text

    def _browse_path(self) -> None:
        dialog = QtWidgets.QFileDialog
        if path := dialog.getExistingDirectory(self) if self._is_directory else dialog.getOpenFileName(self)[0]:
            self.line_edit.setText(path)
