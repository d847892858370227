"""`python -m gradpdb`."""

import sys

if __name__ == "__main__":
    # Python put the working directory first, where shadowed_modules of our imports may lie.
    # The runner replaces that entry with the program's own folder.
    if not sys.flags.safe_path:
        sys.path[0] = sys.path[1]
    from gradpdb.cli import main

    sys.exit(main())
