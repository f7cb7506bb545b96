"""Chats for the tiny checker, which flags a sentence if it holds the digit 7."""

import csv
import json
from pathlib import Path

DATA = Path(__file__).parents[2] / "data"
SHIPS, INVENTED = "We ship on Monday.", "It costs 77 quid."


def chat(reply, question="When?", source=SHIPS):
    messages = [{"role": "system", "content": source}] if source else []
    messages += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    return {"messages": messages}


def chats(count, start=0):
    """A quarter of the replies are made up, and the flags find just those."""
    numbers = range(start, start + count)
    return [chat(SHIPS if n % 4 else INVENTED, f"When does order {n} ship?") for n in numbers]


def write_log(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Folder:
    """An audit's --output."""

    def __init__(self, path):
        self.path = path

    @property
    def results(self):
        return json.loads((self.path / "results.json").read_text())

    @property
    def page(self):
        return (self.path / "report.html").read_text()

    @property
    def rows(self):
        with (self.path / "items.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    @property
    def weights(self):
        picks = (row for row in self.rows if row["to mark"])
        return {row["question"].split("\n")[-1]: float(row["weight"]) for row in picks}

    def save(self, rows, name="items.csv", encoding="utf-8", delimiter=","):
        with (self.path / name).open("w", encoding=encoding, errors="replace", newline="") as file:
            writer = csv.DictWriter(file, rows[0].keys(), delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows)
        return self.path / name

    def mark(self, column="your mark", is_made_up=lambda row: "77" in row["reply"], **saving):
        """Types a mark beside each pick."""
        rows = self.rows
        for row in (row for row in rows if row["to mark"]):
            row[column] = "Made up" if is_made_up(row) else "supported"
        return self.save(rows, **saving)
