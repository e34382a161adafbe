"""With this folder on PYTHONPATH, a save takes as many seconds as the file $SAVE_SECONDS says."""

import os
import sys
import time
from pathlib import Path


def delay_save(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("checkpoint_last.safetensors"):
        time.sleep(float(Path(os.environ["SAVE_SECONDS"]).read_text() or 0))


sys.addaudithook(delay_save)
