"""The 32 cells of Gunupudi and Tate's table II, at the client."""

from swtpm_timing.papers import gunupudi_tate_tables
from tools.bench.result import Result


def run() -> list[Result]:
    cells = gunupudi_tate_tables.measure_commands()
    model_ms = max(abs(cell.model_error_ms) for cell in cells)
    real_ms = max(abs(cell.real_error_ms) for cell in cells)
    held = all(cell.holds for cell in cells)
    return [
        Result("table II, worst from the model", None, model_ms, "ms", "<= 2.5", model_ms <= 2.5),
        Result("table II, worst from the chip", None, real_ms, "ms", "<= 1, or 1%", held),
    ]
