import sys

if not sys.flags.safe_path:
    del sys.path[0]  # `python -m` puts the current folder first, where a random.py would replace Python's own

from runferry.cli.main import main

main()
