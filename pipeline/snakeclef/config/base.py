"""What every group of settings is: typed, frozen, and closed to unknown keys."""

import pydantic
from pydantic import ConfigDict


class Config(pydantic.BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)
