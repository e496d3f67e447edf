"""Parse, call, print. Commands import what they need when they run, so that --help is instant."""

import atexit
import gc
import io
import sys

from privorl.cli.allocator import keep_freed_memory
from privorl.cli.commands import app
from privorl.errors import PrivorlError


def main() -> None:
    # Windows gives redirected output a code page that has no ε, and a file's name need not be text.
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    keep_freed_memory()
    # At exit Python searches every imported library for garbage, which is much of a short command's time.
    atexit.register(gc.freeze)
    try:
        app(prog_name="privorl")
    except PrivorlError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        # By name, since torch may not have been imported.
        if "MemoryError" not in type(error).__name__:
            raise
        print("Error: out of memory. Lower micro_rows or width in --config.", file=sys.stderr)
        sys.exit(1)
