"""ComfyUI's log, which on Windows has only one code page's letters once a launcher or a file takes it."""

import logging
import sys


def escape_missing_letters(record: logging.LogRecord) -> bool:
    """A log filter. Without it, a notice that quotes another script would become a traceback."""
    encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
    record.msg, record.args = record.getMessage().encode(encoding, "backslashreplace").decode(encoding), ()
    return True
