"""A worker that inserts each message into PostgreSQL, with one transaction for each batch."""

import os

import psycopg2
import psycopg2.extras
from mqrun import Message, serve_batches

database = psycopg2.connect(os.environ["DATABASE_URL"])


def book(messages: list[Message]) -> None:
    rows = [(message.id, message.body) for message in messages]
    with database, database.cursor() as cursor:
        psycopg2.extras.execute_values(cursor, "INSERT INTO bookings (id, body) VALUES %s", rows)


serve_batches(book)
