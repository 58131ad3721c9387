import sys

if not sys.flags.safe_path:
    del sys.path[0]  # or a project's `signal.py` would be imported for the standard one

from jobyard.cli import main

main()
