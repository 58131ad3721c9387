"""The main module of a process that a function job starts by `spawn` or `forkserver`.

`multiprocessing` runs it where it would run a script again, to define the script's helpers.
"""

from jobyard.worker import call

if __name__ == "__mp_main__":
    globals().update(call.load_in_child())
