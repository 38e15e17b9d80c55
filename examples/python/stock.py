"""Books each order in SQLite."""

import json
import os
import sqlite3
from contextlib import closing

from mqrun_worker import Dead, Message, serve


def book(db: sqlite3.Connection, message: Message) -> None:
    try:
        order = json.loads(message.body)
        row = (order["order"], order["item"], order["count"])
    except (ValueError, KeyError, TypeError) as error:
        raise Dead(f"not an order: {error!r}") from error
    # A crash can deliver an order again, so booking it twice must be harmless.
    with db:
        db.execute("INSERT OR IGNORE INTO bookings VALUES (?, ?, ?)", row)
    print("booked", order["order"])


with closing(sqlite3.connect(os.environ.get("STOCK_DB", "stock.db"))) as connection:
    connection.execute("CREATE TABLE IF NOT EXISTS bookings (id TEXT PRIMARY KEY, item TEXT, count INTEGER)")
    serve(lambda message: book(connection, message))
