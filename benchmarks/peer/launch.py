"""Runs a command of fairseq 0.12.2, in the environment that install.sh makes.

    FOLDER/bin/python benchmarks/peer/launch.py train|preprocess|generate|validate|interactive ...

fairseq predates today's Python and torch. The repairs here let it start; none changes its sums.
With --cpu, or without a GPU, every stage of --pipeline-devices is placed on the CPU.
"""

import dataclasses
import importlib
import os
import sys

COMMANDS = ("train", "preprocess", "generate", "validate", "interactive")


def repair() -> None:
    """Call before anything imports fairseq."""
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    process_class = dataclasses._process_class

    def hashable(*args, **kwargs):
        # Python 3.11 refuses unhashable defaults, which these two packages use for nested configs.
        cls = process_class(*args, **kwargs)
        if cls.__hash__ is None and cls.__module__.startswith(("fairseq", "hydra")):
            cls.__hash__ = object.__hash__
        return cls

    dataclasses._process_class = hashable

    from fairseq.modules.transformer_layer import TransformerEncoderLayerBase

    # Loading weights turns on an inference shortcut that today's torch no longer accepts.
    TransformerEncoderLayerBase.load_to_BT = property(lambda _: False, lambda _, value: None)


def pipeline_on_cpu() -> None:
    import torch
    from fairseq.distributed import utils
    from fairseq.model_parallel.models.pipeline_parallel_transformer import model

    utils.infer_init_method = lambda *args, **kwargs: None  # It counts GPUs.
    build = model.PipelineParallelTransformerModel.__init__

    def build_on_cpu(self, devices, **kwargs):
        build(self, devices=[torch.device("cpu")] * len(devices), **kwargs)

    model.PipelineParallelTransformerModel.__init__ = build_on_cpu


def run(command: str, arguments: list[str]) -> None:
    """Call after `repair`."""
    import torch

    on_cpu = "--cpu" in arguments or not torch.cuda.is_available()
    if on_cpu and "--pipeline-model-parallel" in arguments:
        pipeline_on_cpu()
    sys.argv = [f"fairseq-{command}", *arguments]
    importlib.import_module(f"fairseq_cli.{command}").cli_main()


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    repair()
    run(sys.argv[1], sys.argv[2:])
    if "--pipeline-model-parallel" in sys.argv:
        # fairscale's worker threads abort the interpreter as it shuts down.
        sys.stdout.flush()
        os._exit(0)
