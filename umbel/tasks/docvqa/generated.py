"""Synthetic receipts with questions about them, to pretrain on (a warm start) without spending any privacy budget.

Names, places and goods are strings of random syllables. The other words are common on real receipts.
"""

import random
from collections.abc import Iterator
from datetime import date, timedelta
from itertools import cycle, pairwise

import numpy as np

from umbel.tasks.docvqa.records import Record

_QUESTIONS = {
    "company": ("Who issued the receipt?", "What is the name of the company?", "Which shop is this from?"),
    "address": ("What is the shop's address?", "Where is the company?", "What is the address?"),
    "date": ("What is the date?", "When was the receipt issued?", "On which date was this bought?"),
    "total": ("What is the total?", "How much had to be paid?", "What is the amount due?"),
}
_TRADES = ("market", "cafe", "restaurant", "bakery", "books", "hardware", "pharmacy", "stores", "foods", "motors")
_LEGAL_FORMS = ("ltd", "inc.", "llc", "& co", "gmbh", "plc", "", "")
_STREETS = ("street", "road", "avenue", "lane", "square")
_DATE_FORMATS = ("%d/%m/%Y", "%m/%d/%y", "%Y-%m-%d", "%d.%m.%Y", "%d %b %Y")
_TOTALS = ("total", "total:", "total due", "amount due", "grand total")
_COLUMNS = 48


def generated_records(count: int, seed: int) -> Iterator[Record]:
    """Yield `count` questions, each on a new random receipt, asking in turn for company, address, date and total."""
    generator = random.Random(seed)
    for number, field in zip(range(count), cycle(_QUESTIONS)):
        lines, answers = _receipt(generator)
        words, boxes = _lay_out(lines)
        question = generator.choice(_QUESTIONS[field])
        yield Record(f"generated receipt {number}", question, answers=(answers[field],), words=words, boxes=boxes)


def _receipt(generator: random.Random) -> tuple[list[str], dict[str, str]]:
    """Make up a receipt. Return its lines of text, and its company, address, date and total as printed."""
    pick = generator.choice
    company = f"{_name(generator)} {pick(_TRADES)} {pick(_LEGAL_FORMS)}".strip()
    address = [
        f"{generator.randint(1, 400)} {_name(generator)} {pick(_STREETS)}{pick((',', ''))}",
        f"{_name(generator)} {generator.randint(1000, 99999)}",
    ]
    day = date(2000, 1, 1) + timedelta(generator.randrange(11_000))
    printed_day = day.strftime(pick(_DATE_FORMATS))
    details = [
        f"{pick(('date:', 'date', ''))} {printed_day} {generator.randrange(24):02}:{generator.randrange(60):02}",
        f"{pick(('receipt', 'order', 'invoice'))} {generator.randrange(10**6)}",
        f"{pick(('cashier:', 'served by'))} {_name(generator)}",
    ]
    generator.shuffle(details)
    bill, total = _bill(generator)
    phone = f"{pick(('tel', 'phone:'))} {generator.randrange(10**8, 10**9)}"
    lines = [company, *address, phone, *details, *bill, "thank you"]
    return lines, {"company": company, "address": " ".join(address), "date": printed_day, "total": total}


def _bill(generator: random.Random) -> tuple[list[str], str]:
    """Make up a receipt's items, tax and payment. Return those lines of text, and the total as printed."""
    lines = []
    subtotal = 0
    for _ in range(generator.randint(1, 5)):
        count = generator.randint(1, 3)
        cents = count * generator.randint(5, 600) * 5
        lines.append(f"{count} {_name(generator)} {_money(cents)}")
        subtotal += cents
    tax = round(subtotal * generator.choice((0, 0.05, 0.1, 0.2)))
    total = subtotal + tax
    if tax:
        lines += [f"subtotal {_money(subtotal)}", f"tax {_money(tax)}"]
    paid = total + -total % generator.choice((1, 1000, 5000))
    lines.append(f"{generator.choice(_TOTALS)} {_money(total)}")
    lines += [f"cash {_money(paid)}", f"change {_money(paid - total)}"]
    return lines, _money(total)


def _name(generator: random.Random) -> str:
    def word() -> str:
        syllables = range(generator.randint(1, 3))
        return "".join(generator.choice("bdfghklmnprstvw") + generator.choice("aeiou") for _ in syllables)

    return " ".join(word() for _ in range(generator.randint(1, 2)))


def _money(cents: int) -> str:
    return f"{cents / 100:.2f}"


def _lay_out(lines: list[str]) -> tuple[tuple[str, ...], np.ndarray]:
    """Lay out lines of text in a fixed-width font. Return the words, and their boxes as fractions of the page."""
    words = []
    boxes = []
    for row, line in enumerate(lines):
        edges = np.cumsum([0, *(len(word) + 1 for word in line.split())]) / max(_COLUMNS, len(line) + 1)
        words += line.split()
        boxes += [(left, row / len(lines), right, (row + 1) / len(lines)) for left, right in pairwise(edges)]
    return tuple(words), np.array(boxes, np.float32)
