from .api.binarize import binarize as binarize
from .api.evaluate import evaluate as evaluate
from .api.export import adapt as adapt
from .api.export import export as export
from .api.fit import fit as fit
from .api.measure import measure as measure
from .api.predict import predict as predict
from .api.predict import predict_case as predict_case
from .api.report import report as report
from .api.suggest import suggest as suggest
from .api.train import train as train
from .core.errors import InputError as InputError
from .core.errors import ModelError as ModelError
from .core.errors import TtafitError as TtafitError
from .core.image import Image as Image
from .models.loading import load_model as load_model
from .policy.policy import Policy as Policy

__version__: str
