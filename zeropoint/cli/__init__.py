"""The `zeropoint` command. commands.py lists its subcommands."""

import gc
import threading


def main() -> None:
    gc.set_threshold(50_000)
    gc.disable()  # Start-up makes many objects and no garbage: spare it the searches.
    collector = threading.Timer(3, gc.enable)
    collector.daemon = True
    collector.start()
    try:  # The imports are in here so that Ctrl+C during them gives no traceback.
        from zeropoint.cli.commands import zeropoint
        from zeropoint.cli.streams import guard_streams

        guard_streams()
        zeropoint(prog_name="zeropoint")
    except KeyboardInterrupt:
        raise SystemExit(130) from None
