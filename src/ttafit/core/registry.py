"""A mapping from explicit tags to classes, which installed packages extend through entry points."""

from typing import Any

from ttafit.core.errors import InputError


class Registry[Entry]:
    """The classes of one protocol. Stored files name them by `tag`, so a tag is unique and never changes."""

    def __init__(self, noun: str, entry_point_group: str) -> None:
        self._noun, self._entry_point_group = noun, entry_point_group
        self._entries: dict[str, Any] = {}
        self._has_loaded_plugins = False

    def register[Class: type](self, entry: Class) -> Class:
        """Register the class `entry` under its own `tag` attribute, and return it.

        Raises:
            InputError: `entry` defines no `tag`, or a class of another name has that tag.
        """
        tag = vars(entry).get("tag")
        if not isinstance(tag, str):
            raise InputError(f"{entry.__qualname__}: a {self._noun} requires a `tag` class attribute. Define one.")
        existing = self._entries.get(tag, entry)
        # A class may replace itself, as when a notebook cell runs again.
        if (existing.__module__, existing.__qualname__) != (entry.__module__, entry.__qualname__):
            raise InputError(
                f"{entry.__qualname__}: the {self._noun} tag {tag!r} belongs to {existing.__qualname__}. "
                "Choose another tag."
            )
        self._entries[tag] = entry
        return entry

    def get(self, tag: str) -> Entry:
        """Return the class registered under `tag`, or raise an `InputError` that lists the valid tags."""
        if tag not in self._entries:
            self._load_plugins()
        if tag not in self._entries:
            raise InputError(f"unknown {self._noun} {tag!r}; valid values are {', '.join(sorted(self._entries))}")
        return self._entries[tag]

    def values(self) -> list[Entry]:
        """Return all registered classes, in the order of registration."""
        self._load_plugins()
        return list(self._entries.values())

    def _load_plugins(self) -> None:
        if not self._has_loaded_plugins:
            from importlib.metadata import entry_points  # Slow to import, and most commands never need it.

            self._has_loaded_plugins = True
            for entry_point in entry_points(group=self._entry_point_group):
                self.register(entry_point.load())
