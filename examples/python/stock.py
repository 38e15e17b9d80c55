"""Books each order in SQLite."""

import os
import sqlite3
from contextlib import closing

from mqrun import Dead, Message, serve


def book(db: sqlite3.Connection, message: Message) -> None:
    order = message.json()
    try:
        row = (order["order"], order["item"], order["count"])
    except (KeyError, TypeError) as error:
        raise Dead(f"not an order: {error!r}") from error
    # A crash can deliver an order again, so booking it twice must be harmless.
    with db:
        db.execute("INSERT OR IGNORE INTO bookings VALUES (?, ?, ?)", row)
    message.log(f"booked {order['order']}")


with closing(sqlite3.connect(os.environ.get("STOCK_DB", "stock.db"))) as connection:
    connection.execute("CREATE TABLE IF NOT EXISTS bookings (id TEXT PRIMARY KEY, item TEXT, count INTEGER)")
    serve(lambda message: book(connection, message))
