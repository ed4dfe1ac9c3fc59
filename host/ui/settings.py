"""The options under Settings > Triptych. The page saves them, and a variable overrides each."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import folder_paths

from ...engine import disk_cache


def saved_settings() -> dict[str, Any]:
    """Return the default user's settings. With --multi-user, the others' do not count."""
    try:
        settings = json.loads(Path(folder_paths.get_user_directory(), "default", "comfy.settings.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return settings if isinstance(settings, dict) else {}


def _value_of(variable: str) -> str:
    return os.environ.get(variable, "").strip()


@dataclass(frozen=True)
class Toggle:
    setting: str
    variable: str
    default: bool

    def is_on(self) -> bool:
        if chosen := _value_of(self.variable).lower():
            return chosen not in ("0", "off", "false", "no")
        return saved_settings().get(self.setting, self.default) is True


SWITCH = Toggle("Triptych.ReplaceLoaders", "TRIPTYCH_REPLACE_LOADERS", default=False)
GGUF_SWITCH = Toggle("Triptych.ReplaceGgufLoaders", "TRIPTYCH_REPLACE_GGUF_LOADERS", default=False)
ENCODE_AHEAD = Toggle("Triptych.EncodeAhead", "TRIPTYCH_ENCODE_AHEAD", default=True)
STREAM = Toggle("Triptych.StreamWeights", "TRIPTYCH_STREAM_WEIGHTS", default=False)
FAST = Toggle("Triptych.Fast", "TRIPTYCH_FAST", default=False)
_DISK_CACHE, _DISK_CAP = "Triptych.DiskCache", "Triptych.DiskCacheMiB"


def switch_options() -> dict[str, Any]:
    """Return the `precision` and `weights` that the switch loads with."""
    return {"precision": "fast" if FAST.is_on() else "auto", "weights": "streamed" if STREAM.is_on() else "auto"}


def apply_cache_settings() -> None:
    saved, usual = saved_settings(), disk_cache.Preferences()
    cap = saved.get(_DISK_CAP)
    disk_cache.PREFERENCES.is_on = saved.get(_DISK_CACHE) is not False
    disk_cache.PREFERENCES.cap_mib = int(cap) if isinstance(cap, (int, float)) and 0 <= cap < 1e9 else usual.cap_mib


def overrides() -> dict[str, str]:
    """Return, for each setting that a variable overrides, that variable with its value."""
    variables = {toggle.setting: toggle.variable for toggle in (SWITCH, GGUF_SWITCH, ENCODE_AHEAD, STREAM, FAST)}
    variables |= {_DISK_CACHE: disk_cache.FOLDER_VARIABLE, _DISK_CAP: disk_cache.CAP_VARIABLE}
    return {setting: f"{name}={_value_of(name)}" for setting, name in variables.items() if _value_of(name)}
