"""Made-up support tickets for the demo and the starter project, drawn from a seed."""

import random
import string
from typing import Any

_TEXTS = {
    "en": (
        "Hello, I was charged {money} for order {order}, but the parcel never came. Please refund me.",
        "Order {order} arrived broken. I paid {money} and would like a replacement.",
        "My card shows {money} twice for order {order}. Can you check?",
        "Please cancel order {order} and send the {money} back to my account.",
        "The invoice for order {order} says {money}, which is more than I agreed to.",
        "I returned order {order} last week and am still waiting for my {money}.",
    ),
    "de": (
        "Guten Tag, für die Bestellung {order} wurden {money} abgebucht, aber das Paket kam nie an.",
        "Die Bestellung {order} kam beschädigt an. Ich habe {money} bezahlt und möchte Ersatz.",
        "Auf meiner Karte stehen zweimal {money} für die Bestellung {order}. Bitte prüfen Sie das.",
        "Bitte stornieren Sie die Bestellung {order} und überweisen Sie mir die {money} zurück.",
        "Auf der Rechnung zur Bestellung {order} stehen {money}, das ist mehr als vereinbart.",
        "Ich habe die Bestellung {order} zurückgeschickt und warte noch auf meine {money}.",
    ),
}
_CURRENCIES = ("EUR", "USD", "GBP", "CHF")


def make_tickets(count: int, seed: int) -> list[dict[str, Any]]:
    """Rows that cycle through both languages and both lengths of order id."""
    draw = random.Random(seed)
    rows = []
    for index in range(count):
        language, length = ("en", "de")[index % 2], ("short", "long")[(index + 1) // 2 % 2]
        order = f"{draw.choice(string.ascii_uppercase)}-{draw.randint(1000, 9999)}"
        if length == "long":
            order += f"-{''.join(draw.choices(string.ascii_uppercase, k=2))}{draw.randint(10000, 99999)}"
        amount, currency = f"{draw.randint(500, 99999) / 100:.2f}", draw.choice(_CURRENCIES)
        rows.append(
            {
                "id": f"t-{index + 1:03}",
                "input": draw.choice(_TEXTS[language]).format(order=order, money=f"{amount} {currency}"),
                "expected": {"order_id": order, "amount": float(amount), "currency": currency},
                "slices": [f"lang:{language}", f"id:{length}"],
            }
        )
    return rows
