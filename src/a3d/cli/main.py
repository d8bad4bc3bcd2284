"""The `a3d` command. It imports torch only once the arguments are known to be good."""

import gc
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from a3d.cli.parser import VERBS, parser, settings
from a3d.core.errors import InputError

BAD_INPUT, INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _dispatch(arguments)
    except (InputError, OSError) as error:
        print(f"a3d: {error}", file=sys.stderr)
        return BAD_INPUT
    except KeyboardInterrupt:
        print("a3d: Interrupted. The same command with the same --out resumes.", file=sys.stderr)
        return INTERRUPTED


def _dispatch(arguments: Sequence[str] | None) -> int:
    flags = vars(parser().parse_args(arguments))
    if (command := flags.pop("command")) is None:
        parser().print_help()
        return 0
    if command in VERBS:
        flags = settings(command, flags)
    if command not in ("replay", "report", "list") and not flags.get("out"):
        flags["out"] = Path("runs", f"{command}-{datetime.now():%Y%m%d-%H%M%S}")

    gc.disable()  # Otherwise the collector walks torch's objects again and again: as they load, and at the exit.
    from a3d.cli import commands, demo

    gc.freeze()
    gc.enable()

    if command in VERBS:
        return commands.verb(command, flags)
    others = {"demo": demo.demo, "report": commands.report, "compare": commands.compare, "list": commands.names}
    others[command](**flags)  # type: ignore[operator]
    return 0
