"""The parts of the default method, each of which the ablation benchmark turns off."""

from pydantic import BaseModel, ConfigDict, NonNegativeInt


class SearchOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    use_successive_halving: bool = True
    use_histogram_matching: bool = True
    use_standardization: bool = True
    use_pseudo_labels: bool = True
    use_view_weights: bool = True
    corrector_steps: NonNegativeInt | None = None  # By default they grow with the budget.
