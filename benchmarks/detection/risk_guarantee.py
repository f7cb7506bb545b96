"""How often a certified risk threshold breaks its error rate, on simulated traffic.

python -m benchmarks.detection.risk_guarantee
"""

import argparse

from tabulate import tabulate

from tests.cli.tune.simulations import errors_of_whole_fits, errors_with_passages

# A shape is the passages, the most questions on one, and how much they differ in hardness.
SETTINGS = [(None, 0.2, 0.9), ((150, 19, 2), 0.2, 0.9), ((60, 19, 3), 0.35, 0.95)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=1000)
    fits = parser.parse_args().fits
    rows = []
    for shape, error_rate, confidence in SETTINGS:
        if shape:
            errors = errors_with_passages(fits, shape, error_rate, confidence)
        else:
            errors = errors_of_whole_fits(fits, error_rate, confidence)
        row = {
            "Held-out questions": f"{shape[0]} passages" if shape else "400 independent ones",
            "Rate, confidence": f"{error_rate}, {confidence}",
            "Got a threshold": len(errors),
            "True rate above the target": sum(error > error_rate for error in errors),
            "Allowed": round(fits * (1 - confidence)),
        }
        rows.append(row)
    print(tabulate(rows, "keys", "github"))


if __name__ == "__main__":
    main()
