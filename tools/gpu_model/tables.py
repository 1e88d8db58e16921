"""Formats a step's operations and kernels as tables, with the most bytes first."""

from collections import defaultdict
from collections.abc import Sequence

from tools.gpu_model.occupancy import compute_occupancy, shorten_signature
from tools.gpu_model.recorder import Launch, Operation

_MISSING = "-"


def _format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Right-align all columns but the last."""
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join([*map(str.rjust, line[:-1], widths), line[-1]]) for line in lines)


def _format_ratio(numerator: float, denominator: float, specification: str) -> str:
    return format(numerator / denominator, specification) if denominator else _MISSING


def format_operations(operations: list[Operation]) -> str:
    groups = defaultdict(list)
    for operation in operations:
        groups[operation.name].append(operation)
    rows = [
        (
            len(group),
            sum(len(each.native_launches) for each in group),
            sum(each.torch_launch_count for each in group),
            round(sum(each.byte_count for each in group) / 1e6, 1),
            name,
        )
        for name, group in groups.items()
    ]
    rows.sort(key=lambda row: -row[3])
    return _format_table(("calls", "our launches", "torch's", "MB", "operation"), rows)


def _extrapolate(launches: list[Launch], counter: str) -> float:
    """Return a counter's sum over the whole grids of `launches`."""
    records = [launch.record for launch in launches if launch.record.traced_block_count]
    return sum(
        getattr(each, counter) * each.block_count / each.traced_block_count for each in records
    )


def _create_kernel_row(launches: list[Launch], register_count: int | None) -> list[object]:
    record = launches[0].record
    occupancy = _MISSING
    if register_count is not None:
        occupancy = (
            f"{compute_occupancy(register_count, record.thread_count, record.shared_bytes):.0%}"
        )
    sector_count = _extrapolate(launches, "global_sectors")
    block_counts = [launch.record.block_count for launch in launches]
    is_approximate = any(launch.has_partial_inputs for launch in launches)
    return [
        len(launches),
        round(sum(launch.record.buffer_bytes for launch in launches) / 1e6, 1),
        round(32 * sector_count / 1e6, 1),
        "-".join(map(str, sorted({min(block_counts), max(block_counts)}))),
        record.thread_count,
        f"{record.shared_bytes / 1024:.1f}",
        register_count or _MISSING,
        occupancy,
        _format_ratio(sector_count, _extrapolate(launches, "global_requests"), ".1f"),
        _format_ratio(_extrapolate(launches, "global_bytes"), 32 * sector_count, ".0%"),
        _format_ratio(
            _extrapolate(launches, "bank_conflicts"),
            _extrapolate(launches, "shared_requests"),
            ".2f",
        ),
        shorten_signature(launches[0].signature) + " ~" * is_approximate,
    ]


def format_kernels(launches: list[Launch], register_counts: dict[str, int]) -> str:
    """One row per kernel and block configuration. docs/gpu-model.md has the columns."""
    groups = defaultdict(list)
    for launch in launches:
        record = launch.record
        groups[launch.signature, record.thread_count, record.shared_bytes].append(launch)
    ordered = sorted(groups.values(), key=lambda group: -_extrapolate(group, "global_sectors"))
    header = (
        *(
            "launches",
            "MB",
            "sector MB",
            "grid blocks",
            "threads",
            "shared KB",
            "registers",
            "occupancy",
        ),
        *("sectors/request", "used", "conflicts/request", "kernel"),
    )
    rows = [_create_kernel_row(group, register_counts.get(group[0].signature)) for group in ordered]
    return _format_table(header, rows)
