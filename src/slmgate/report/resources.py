"""Speed and memory as labelled lines, for every kind of report."""

from slmgate.results.device import Latency, Resources


def resource_lines(resources: Resources) -> list[tuple[str, str]]:
    sustained, hardware = resources.sustained, resources.hardware
    ratio = sustained and sustained.ratio
    figures = {
        "load_seconds": ("load", _formatted("{:.2f} s", resources.load_seconds)),
        "first_token_cold": ("first token, cold", _latency(resources.first_token_cold)),
        "first_token_warm": ("first token, warm", _latency(resources.first_token_warm)),
        "prompt_tokens_per_second": ("prompt", _formatted("{:,.0f} tokens/s", resources.prompt_tokens_per_second)),
        "decode_tokens_per_second": ("decode", _formatted("{:,.1f} tokens/s", resources.decode_tokens_per_second)),
        "sustained": (
            "sustained",
            f"{ratio:.2f} of its first speed after {sustained.seconds:g} s" if sustained and ratio else None,
        ),
        "peak_memory_bytes": ("peak memory", megabytes(resources.peak_memory_bytes)),
        "peak_gpu_memory_bytes": ("GPU memory", megabytes(resources.peak_gpu_memory_bytes)),
        "file_bytes": ("file", megabytes(resources.file_bytes)),
        "bits_per_weight": ("bits per weight", _formatted("{:.2f}", resources.bits_per_weight)),
    }
    if not (hardware.gpus or resources.peak_gpu_memory_bytes):
        del figures["peak_gpu_memory_bytes"]
    lines = [
        (label, text or f"not measured: {resources.unmeasured.get(field, 'too few requests')}")
        for field, (label, text) in figures.items()
    ]
    parts = [
        hardware.cpu,
        f"{hardware.cores} cores",
        f"{hardware.memory_bytes / 1e9:.0f} GB",
        *hardware.gpus,
        hardware.system,
    ]
    return [*lines, ("hardware" if resources.local else "measured from", ", ".join(parts))]


def megabytes(size: int | None) -> str | None:
    return _formatted("{:,.0f} MB", size and size / 1e6)


def _formatted(form: str, value: float | None) -> str | None:
    return None if value is None else form.format(value)


def _latency(latency: Latency | None) -> str | None:
    return f"{latency.p50 * 1000:,.0f} ms median, {latency.p95 * 1000:,.0f} ms p95, of {latency.n}" if latency else None
