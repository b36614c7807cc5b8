"""The `slmgate` program."""

import sys


def main() -> None:
    """Runs the command line. It is imported here, so that an early Ctrl-C prints no traceback."""
    try:
        from slmgate.cli import main as command_line

        command_line.main()
    except KeyboardInterrupt:
        sys.exit(130)
    except SystemExit:
        raise
    except BaseException:  # Python's own status would be 1, which means a block.
        sys.excepthook(*sys.exc_info())
        sys.exit(3)


if __name__ == "__main__":
    main()
