"""Note each file that Jobyard hashes, in every Python that has this folder on its path.

The names go to the file `hashed` in the folder $WATCHED. While `hold.NAME` is there, the hashing of
NAME waits, as if the file were huge.
"""

import os
import time

_FOLDER, _readv = os.environ["WATCHED"], os.readv


def readv(descriptor, buffers):
    if not os.lseek(descriptor, 0, os.SEEK_CUR):
        name = os.readlink(f"/proc/self/fd/{descriptor}")
        if not name.startswith(("/usr/", "/bin/")):  # a program keeps its whole path
            name = os.path.basename(name)
        with open(f"{_FOLDER}/hashed", "a") as file:
            file.write(f"{name}\n")
        while os.path.exists(f"{_FOLDER}/hold.{name}"):
            time.sleep(0.01)
    return _readv(descriptor, buffers)


os.readv = readv
