"""Formats the measurements as Markdown tables."""

from benchmarks.paths.kinds import DEFAULT_KIND

_SLOWEST_COUNT = 8


def _format_table(header, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def _format_duration(seconds):
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def _format_grid(measurements, get_column):
    """Format one row per path and database. A cell shows the review count if that was reduced for a slow model."""
    headers, rows = list(dict.fromkeys(map(get_column, measurements))), {}
    for measurement in measurements:
        count_suffix = f" for {measurement['reviews']:,}" * (measurement["reviews"] < measurement["size"])
        rows.setdefault((measurement["path"], measurement["database"]), {})[get_column(measurement)] = (
            _format_duration(measurement["seconds"]) + count_suffix
        )
    lines = ([*key, *(row.get(header, "") for header in headers)] for key, row in sorted(rows.items()))
    return _format_table(["Path", "Database", *headers], lines)


def _format_slowest(measurements):
    ranked = sorted(measurements, key=lambda measurement: -measurement["seconds"] / measurement["reviews"])[
        :_SLOWEST_COUNT
    ]
    rows = (
        [
            *(measurement[key] for key in ("path", "database", "kind")),
            *map(_format_duration, (measurement["seconds"], measurement["cpu_seconds"])),
        ]
        for measurement in ranked
    )
    return _format_table(["Path", "Database", "Kind", "Time", "CPU"], rows)


def format_summary(measurements):
    sizes, sections = sorted({measurement["size"] for measurement in measurements}), {}
    if default_kind_measurements := [
        measurement for measurement in measurements if measurement["kind"] == str(DEFAULT_KIND)
    ]:
        sections[f"By size, on {DEFAULT_KIND}"] = _format_grid(
            default_kind_measurements, lambda measurement: f"{measurement['size']:,}"
        )
    for size in sizes:
        same_size = [measurement for measurement in measurements if measurement["size"] == size]
        if {measurement["kind"] for measurement in same_size} != {str(DEFAULT_KIND)}:
            sections[f"By kind, on {size:,} reviews"] = _format_grid(same_size, lambda measurement: measurement["kind"])
    for size in sizes:  # model paths are excluded, since inference dominates their time
        if same_size := [
            measurement
            for measurement in measurements
            if measurement["size"] == size and not measurement["path"].startswith("model/")
        ]:
            sections[f"The worst on {size:,} reviews"] = _format_slowest(same_size)
    return "".join(f"\n## {title}\n\n{table}\n" for title, table in sections.items())
