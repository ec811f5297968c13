"""Send a signal to a whole command when one of its processes is about to publish a certain file.

TESSERA_TEST_FAULT is "SIGNAL PATTERN". The pattern is searched for in the file's path.
"""

import os
import re
import signal
import sys
import time

_NAME, _PATTERN = os.environ["TESSERA_TEST_FAULT"].split(" ", 1)
_COMMAND = int(os.environ.setdefault("TESSERA_TEST_COMMAND", str(os.getpid())))
_fired = []


def _audit(event, arguments):
    if event == "os.rename" and not _fired and re.search(_PATTERN, str(arguments[1])):
        _fired.append(True)
        os.kill(_COMMAND, getattr(signal, _NAME))
        if _NAME == "SIGKILL":  # This process must notice by itself, and never publish the file.
            time.sleep(600)


sys.addaudithook(_audit)
