"""Methods that fit a policy."""

from ttafit.fitting.base import FIT_METHODS, FitContext, FitMethod, FitResult
from ttafit.fitting.published import method as _published_methods  # noqa: F401  Registers them.
from ttafit.fitting.search.method import SearchMethod

__all__ = ["FIT_METHODS", "FitContext", "FitMethod", "FitResult", "SearchMethod"]
