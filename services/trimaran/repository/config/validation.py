"""What every validation rule is given."""

from dataclasses import dataclass, field

from trimaran.repository.config.folder import ModelFolder
from trimaran.repository.config.location import Location
from trimaran.wire.proto.model_config_pb2 import ModelConfig


@dataclass(frozen=True)
class Validation:
    """One pass over a config. A rule raises at the first error, and adds to `warnings`."""

    config: ModelConfig
    root: Location
    folder: ModelFolder
    # Until this is true the backend may still add tensors, their types and dims, and a max_batch_size.
    is_complete: bool
    warnings: list[str] = field(default_factory=list)

    def warn(self, location: Location, message: str) -> None:
        self.warnings.append(location.say(message))

    def exceeds_batch_size(self, rows: int) -> bool:
        is_known = self.is_complete or self.config.max_batch_size > 0
        return is_known and rows > self.config.max_batch_size
