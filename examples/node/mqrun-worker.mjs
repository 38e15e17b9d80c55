// @ts-check
// mqrun's worker protocol. Copy this file beside your handler, and import it before anything prints.
import { Buffer } from "node:buffer";
import process from "node:process";

/**
 * @typedef {object} Message
 * @property {string} id
 * @property {string} topic
 * @property {string | null} tag
 * @property {string[]} keys
 * @property {number} attempt
 * @property {string} sent_at
 * @property {Record<string, string>} properties
 * @property {Buffer} body
 */

// The real stdout is kept for answers, and console.log goes to mqrun's log.
const write = process.stdout.write.bind(process.stdout);
process.stdout.write = process.stderr.write.bind(process.stderr);

/** @param {object} fields */
const say = (fields) => write(`${JSON.stringify(fields)}\n`);

/** Dead-letters the message now. Any other error retries it. */
export class Dead extends Error {}

/**
 * @param {string} line
 * @param {(message: Message) => unknown} handle
 */
async function answer(line, handle) {
  const { delivery, body, body_base64, ...fields } = JSON.parse(line);
  try {
    await handle({ ...fields, body: body === undefined ? Buffer.from(body_base64, "base64") : Buffer.from(body) });
    say({ delivery, outcome: "ack" });
  } catch (error) {
    say({ delivery, outcome: error instanceof Dead ? "dead" : "retry", error: String(error) });
  }
}

/**
 * Handles messages as they come, many at once, and resolves when mqrun has no more.
 * @param {(message: Message) => unknown} handle
 */
export async function serve(handle) {
  say({ ready: true });
  /** @type {Set<Promise<unknown>>} */
  const running = new Set();
  // readline would also end a line at U+2028, which JSON may hold.
  let rest = "";
  for await (const chunk of process.stdin.setEncoding("utf8")) {
    const lines = chunk.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines) {
      /** @type {Promise<unknown>} */
      const work = answer(line, handle).finally(() => running.delete(work));
      running.add(work);
    }
  }
  await Promise.all(running);
}
