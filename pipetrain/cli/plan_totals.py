"""What `plan` says of a whole run, in words and as JSON: its time, its disk and its memory."""

from collections.abc import Sequence
from typing import Any

from pipetrain.checkpoints.folder import BEST, LAST
from pipetrain.planning.costs import format_bytes
from pipetrain.schema import Config
from pipetrain.training.dry_run import RunForecast
from pipetrain.training.run_disk import EPOCH, RANKED, UPDATE, RunDisk

_SPARE_MEMORY = "freed memory that the allocator keeps"
GPU_MEMORY_LEFT_OUT = ["CUDA's context", "kernels' workspaces", _SPARE_MEMORY]
_KEEP_FLAGS = {EPOCH: "--keep-last-epochs", UPDATE: "--keep-interval-updates"}


def time_as_json(forecast: RunForecast) -> dict[str, Any] | None:
    """Return the time of what is left of the run, or of one epoch if it has no limit."""
    if forecast.estimated:
        return None
    time = forecast.time
    totals = {
        "seconds": time.seconds,
        "train_seconds": time.train_seconds,
        "validation_seconds": time.validation_seconds,
        "updates": time.updates,
        "validations": time.validations,
    }
    if not time.limit:
        totals = {name: total / time.epochs for name, total in totals.items()}
    return {
        "per": "run" if time.limit else "epoch",
        **totals,
        "updates_done": time.first_update,
        "limit": time.limit or None,
        "early_stops": list(time.early_stops),
        "left_out": _time_left_out(forecast.config),
    }


def describe_time(forecast: RunForecast) -> str:
    time, config = forecast.time, forecast.config
    if forecast.estimated:
        updates = config.optimization.max_update or 1000
        duration = format_duration(updates * forecast.prediction.seconds)
        return f"Roughly {duration} for {_count(updates, 'update')}. Give DATA for the whole run."
    if not time.pauses:
        return f"None. The run has reached {time.limit}, after update {time.first_update:,}."
    early = " or ".join(time.early_stops)
    if time.limit:
        text = (
            f"{'At most' if early else 'About'} {format_duration(time.seconds)} for the "
            f"{_count(time.updates, 'update')} up to {time.limit}"
        )
        text += f", since {early} may end the run sooner." if early else "."
    else:
        text = (
            f"About {format_duration(time.seconds / time.epochs)} for each epoch of "
            f"{_count(round(time.updates / time.epochs), 'update')}. The run goes on until "
            f"{f'{early} ends it' if early else 'you stop it'}."
        )
    if time.first_update:
        text += f" It resumes after update {time.first_update:,}."
    if time.validations:
        validations = _count(time.validations, "validation") if time.limit else "validations"
        each = format_duration(time.seconds_to_validate)
        text += f" That includes {validations} of roughly {each}"
        text += ", with decoding." if config.validation.eval_bleu else "."
    return f"{text} It leaves out {join_words(_time_left_out(config))}."


def _time_left_out(config: Config) -> list[str]:
    left_out = ["start-up"]
    if config.data.teacher:
        left_out.append("the teacher's translating")
    if config.data.preference == "dpo":
        left_out.append("DPO's first pass over the data")
    if config.validation.eval_bleu:
        left_out.append("scoring the translations")
    if not config.checkpoint.no_save:
        left_out.append("saving")
    return left_out


def disk_as_json(forecast: RunForecast) -> dict[str, Any]:
    disk, has_limit = forecast.disk, bool(forecast.time.limit)
    return {
        "folder": str(disk.folder),
        "peak_bytes": disk.peak if _is_disk_known(forecast) else None,
        "final_bytes": disk.final if has_limit else None,
        "bytes_per_epoch": None if has_limit or forecast.estimated else disk.growth,
        "checkpoint_bytes": disk.checkpoint.saved,
        "frozen_bytes": disk.checkpoint.frozen,
        "held_bytes": disk.held,
        "free_bytes": disk.free,
        "left_out": _disk_left_out(forecast),
    }


def describe_disk(forecast: RunForecast) -> str:
    disk, config, size = forecast.disk, forecast.config, forecast.disk.checkpoint
    folder = f"{disk.folder}/"
    if not forecast.time.pauses:
        return f"No more than the {format_bytes(disk.held)} of checkpoints in {folder}."
    if config.checkpoint.no_save:
        return f"Only logs in {folder}, because of --no-save."
    peak = f"At most {format_bytes(disk.peak)} in {folder}"
    if forecast.time.limit:
        sentences = [
            f"{peak}, during a save.",
            f"At the end {format_bytes(disk.final)}, for {_describe_kept(disk)}.",
        ]
    elif not disk.piles_up:
        sentences = [f"{peak}, for {_describe_kept(disk)} and the copy that a save makes."]
    elif forecast.estimated:
        sentences = ["Give DATA for the total, which grows with the run."]
    else:
        sentences = [f"{peak}, and {format_bytes(disk.growth)} more with each epoch."]
    sentences.append(f"A checkpoint takes {format_bytes(size.saved)}.")
    if size.frozen:
        sentences.append(
            f"The frozen weights take {format_bytes(size.frozen)}: once during the run, and at its "
            "end in both the best and the last checkpoint."
        )
    if disk.piles_up:
        flags = [f"{_KEEP_FLAGS[kind]} N" for kind in disk.piles_up]
        sentences.append(f"With {join_words(flags)}, old ones are removed.")
    if left_out := _disk_left_out(forecast):
        sentences.append(f"This leaves out {join_words(left_out)}.")
    if disk.free is not None:
        sentences.append(f"The disk has {format_bytes(disk.free)} free.")
    return " ".join(sentences)


def disk_warning(forecast: RunForecast) -> str:
    """Return a warning if the disk has less room than the run may need, or an empty string."""
    disk, flags = forecast.disk, forecast.config.checkpoint
    needed = disk.peak if forecast.estimated else disk.needed
    if disk.free is None or needed <= disk.free or not forecast.time.pauses:
        return ""
    remedies = ["another --save-dir", *(f"{_KEEP_FLAGS[kind]} 1" for kind in disk.piles_up)]
    if not flags.no_save_optimizer_state:
        remedies.append("--no-save-optimizer-state")
    return (
        f"the run may write {format_bytes(needed)} to {disk.folder}, but its disk has only "
        f"{format_bytes(disk.free)} free.\n  Make room, or try {join_words(remedies, 'or')}."
    )


def _is_disk_known(forecast: RunForecast) -> bool:
    """Return False if checkpoints pile up, and no DATA tells how many."""
    return not (forecast.estimated and forecast.disk.piles_up)


def _describe_kept(disk: RunDisk) -> str:
    """Name the checkpoints that the folder has at the end."""
    names = {EPOCH: "epoch checkpoint", UPDATE: "update checkpoint", RANKED: "ranked checkpoint"}
    single = [name for kind, name in [(BEST, "best"), (LAST, "last")] if kind in disk.kept]
    parts = [f"the {name} checkpoint" for name in single]
    parts += [_count(disk.kept[kind], name) for kind, name in names.items() if kind in disk.kept]
    return join_words(parts)


def _disk_left_out(forecast: RunForecast) -> list[str]:
    left_out = ["each checkpoint's tokeniser"] if forecast.estimated else []
    if forecast.config.data.teacher:
        left_out.append("the teacher's translations")
    return left_out


def memory_as_json(forecast: RunForecast) -> dict[str, Any]:
    left_out = [*_program_parts(forecast), *_memory_left_out(forecast)]
    return {"process_bytes": forecast.process_bytes, "left_out": left_out}


def describe_memory(forecast: RunForecast) -> str:
    peaks, places = forecast.prediction.peak_bytes, forecast.prediction.plan.places
    text = f"{format_bytes(max(peaks))} of tensors"
    if len(places) > 1:
        text += f" on the fullest lane, and {format_bytes(sum(peaks))} in all"
    program = join_words(_program_parts(forecast))
    where = "on the host" if _has_gpu(forecast) else "in each process"
    return (
        f"{text}. A run needs more. {program} take another {format_bytes(forecast.process_bytes)} "
        f"{where}. Also left out, of unknown size: {join_words(_memory_left_out(forecast))}."
    )


def _program_parts(forecast: RunForecast) -> list[str]:
    """Name what `process_bytes` was measured on."""
    return ["Python", "torch"] if forecast.estimated else ["Python", "torch", "the data"]


def _memory_left_out(forecast: RunForecast) -> list[str]:
    """Name the memory that is neither in a lane's peak nor in `process_bytes`."""
    left_out = ["the data"] if forecast.estimated else []
    if forecast.config.validation.eval_bleu:
        left_out.append("validation's decoding")
    return left_out + (GPU_MEMORY_LEFT_OUT if _has_gpu(forecast) else [_SPARE_MEMORY])


def _has_gpu(forecast: RunForecast) -> bool:
    return any(place.kind == "cuda" for place in forecast.prediction.plan.places)


def format_duration(seconds: float) -> str:
    """Return a time such as `17 min` or `3.5 h`, no more exact than a prediction is."""
    for unit, scale, least in [("days", 86400, 2), ("h", 3600, 1.5), ("min", 60, 1.5)]:
        if (count := seconds / scale) >= least:
            return f"{count:,.{1 if count < 10 else 0}f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 1 else f"{seconds:.2f} s"


def join_words(words: Sequence[str], conjunction: str = "and") -> str:
    """Return a list such as `a, b and c`."""
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else words[0]


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
