"""A rank that runs several commands, given as JSON, and ends at once if it unpickles anything."""

import json
import os
import pickle
import sys
import traceback
from pathlib import Path

import babel.core
import torch.distributed as dist

from pipetrain.backends.native.rendezvous import FOLDER
from pipetrain.cli.main import main


def forbid_unpickling():
    def refuse(*args, **kwargs):
        traceback.print_stack()
        os._exit(9)

    babel.core.get_global("language_aliases")  # Babel keeps its own tables in a pickle.
    pickle.load = pickle.loads = pickle._Unpickler.load = refuse
    pickle.Unpickler = type("Unpickler", (pickle.Unpickler,), {"__init__": refuse})
    dist.distributed_c10d._unpickler = refuse
    sys.addaudithook(lambda event, args: event == "pickle.find_class" and refuse())


if __name__ == "__main__":
    forbid_unpickling()
    folder = Path(os.environ[FOLDER])
    for number, command in enumerate(json.loads(sys.argv[1])):
        store = folder / str(number)  # Ranks meet anew for each command.
        store.mkdir(exist_ok=True)
        os.environ[FOLDER] = str(store)
        if status := main(list(map(str, command))):
            sys.exit(status)
