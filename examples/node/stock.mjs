// @ts-check
// Books each order in a file.
import { Dead, serve } from "./mqrun-worker.mjs";
import { open } from "node:fs/promises";
import process from "node:process";

/**
 * @param {import("./mqrun-worker.mjs").Message} message
 * @returns {{order: string, item: string, count: number}}
 */
function parse(message) {
  try {
    return JSON.parse(message.body.toString());
  } catch (error) {
    throw new Dead(`not an order: ${error}`, { cause: error });
  }
}

const bookings = await open(process.env.STOCK_DB ?? "stock.db", "a");
await serve(async (message) => {
  const order = parse(message);
  await bookings.write(`${JSON.stringify(order)}\n`);
  console.log("booked", order.order);
});
await bookings.close();
