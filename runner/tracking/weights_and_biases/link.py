"""The file in a run's folder that says which W&B runs hold its history."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from collectors.runtime.files import write_whole

FILE_NAME = "wandb/link.json"


@dataclass
class Link:
    project: str
    entity: str | None
    group: str
    name: str
    online_id: str | None = None  # the run that a resume continues
    offline_ids: list[str] = field(default_factory=list)  # segments that the online run does not hold yet
    format_version: int = 1

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None if the run never used W&B, or a crash damaged the file."""
        try:
            stored = json.loads((folder / FILE_NAME).read_bytes())
            return cls(**{entry.name: stored[entry.name] for entry in dataclasses.fields(cls)})
        except (FileNotFoundError, ValueError, KeyError):
            return None

    def write(self, folder: Path) -> None:
        write_whole(folder / FILE_NAME, json.dumps(dataclasses.asdict(self), indent=2) + "\n")
