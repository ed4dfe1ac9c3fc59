"""The options under Settings > Triptych. The page saves them, and a variable overrides each."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import folder_paths


def saved_settings() -> dict[str, Any]:
    """The default user's. With --multi-user, the others' do not count."""
    try:
        settings = json.loads(Path(folder_paths.get_user_directory(), "default", "comfy.settings.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return settings if isinstance(settings, dict) else {}


@dataclass(frozen=True)
class Toggle:
    setting: str
    variable: str
    default: bool

    def is_on(self) -> bool:
        if chosen := os.environ.get(self.variable, "").strip().lower():
            return chosen not in ("0", "off", "false", "no")
        return saved_settings().get(self.setting, self.default) is True


SWITCH = Toggle("Triptych.ReplaceLoaders", "TRIPTYCH_REPLACE_LOADERS", default=False)
ENCODE_AHEAD = Toggle("Triptych.EncodeAhead", "TRIPTYCH_ENCODE_AHEAD", default=True)
