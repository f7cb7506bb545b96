"""Reads and saves a sheet of items, as a person who marks it would."""

import csv


def sheet(folder):
    with (folder / "items.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save(rows, path, encoding="utf-8", delimiter=","):
    with path.open("w", encoding=encoding, errors="replace", newline="") as file:
        writer = csv.DictWriter(file, rows[0].keys(), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
