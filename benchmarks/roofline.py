"""The machine's limits: GB/s read from memory and, on x86, billions of operations a second in each type."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Roofline:
    bytes_per_second: float
    operations_per_second: dict[str, float]  # by dtype; empty without AVX2

    def best(self, other: "Roofline") -> "Roofline":
        """A neighbour can only lower a reading, and a low limit flatters whatever is set against it."""
        peaks = {
            dtype: max(peak, other.operations_per_second[dtype]) for dtype, peak in self.operations_per_second.items()
        }
        return Roofline(max(self.bytes_per_second, other.bytes_per_second), peaks)

    def __str__(self) -> str:
        peaks = (f"{peak / 1e9:.0f} GOP/s in {dtype}" for dtype, peak in self.operations_per_second.items())
        return ", ".join([f"{self.bytes_per_second / 1e9:.1f} GB/s", *peaks])


def measure_roofline(threads: int) -> Roofline:
    """Needs a C compiler with OpenMP."""
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "roofline"
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-O3", "-march=native", "-fopenmp", source, "-o", program], check=True)
        output = subprocess.check_output([program], env={**os.environ, "OMP_NUM_THREADS": str(threads)})
    rates = {name: 1e9 * rate for name, rate in json.loads(output).items()}
    return Roofline(rates.pop("read"), rates)


if __name__ == "__main__":
    print(measure_roofline(os.cpu_count() or 1))
