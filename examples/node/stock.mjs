// @ts-check
// Books each order in a file. Run `npm install` here first.
import { open } from "node:fs/promises";
import process from "node:process";
import { serve } from "mqrun";

const bookings = await open(process.env.STOCK_DB ?? "stock.db", "a");

/** @param {import("mqrun").Message} message */
async function book(message) {
  const order = message.json();
  await bookings.write(`${JSON.stringify(order)}\n`);
  message.log(`booked ${order.order}`);
}

await serve(book, { close: () => bookings.close() });
