// Runs handlers, and speaks the JSON lines that pass between mqrun and a worker.
import { Buffer } from "node:buffer";
import { setMaxListeners } from "node:events";
import process from "node:process";
import { Message, Retry, failure, success } from "./message.js";

/** @typedef {import("./message.js").Result} Result */
/** @typedef {(message: Message) => unknown} Handler */
/** @typedef {void | (Error | null | undefined)[]} Errors Nothing to ack all, or an error or null for each message. */
/** @typedef {(messages: Message[]) => Errors | Promise<Errors>} BatchHandler */

/**
 * @typedef {object} Hooks
 * @property {() => unknown} [setup] Awaited before the worker is ready.
 * @property {() => unknown} [close] Awaited after the last handler.
 * @property {(isDraining: boolean) => unknown} [draining] Gets true when the consumer begins to drain, and false when
 *   it runs again.
 */

/**
 * @param {BatchHandler} handle
 * @param {Message[]} messages
 * @returns {Promise<Result | Result[]>} One result stands for all the messages.
 */
async function attempt(handle, messages) {
  try {
    const given = [...messages];
    const errors = (await handle(given)) ?? messages.map(() => null);
    if (errors.length !== messages.length) {
      throw new TypeError(`the handler returned ${errors.length} results for ${messages.length} messages`);
    }
    const hasFailed = messages.map((_, index) => errors[index] !== null && errors[index] !== undefined);
    if (hasFailed.includes(true) && messages.some((message, index) => given[index] !== message)) {
      throw new TypeError("the handler changed its array, so nobody can tell which messages have failed");
    }
    return messages.map((message, index) => (hasFailed[index] ? failure(message, errors[index]) : success(message)));
  } catch (error) {
    return failure(messages[0], error);
  }
}

/**
 * @param {Handler} handle
 * @returns {BatchHandler}
 */
const singly = (handle) => async (messages) => {
  // mqrun runs the messages of a batch that fails one at a time, so this mistake loses nothing.
  if (messages.length > 1) throw new Retry("this consumer has `batch`, so call serveBatches");
  await handle(messages[0]);
};

/**
 * For a unit test: runs a handler as a worker would.
 * @param {Handler} handle
 * @param {Message} message
 */
export async function run(handle, message) {
  return (await runBatch(singly(handle), [message]))[0];
}

/**
 * Like `run`, for a batch handler.
 * @param {BatchHandler} handle
 * @param {Message[]} messages
 */
export async function runBatch(handle, messages) {
  const said = await attempt(handle, messages);
  return Array.isArray(said) ? said : messages.map(() => said);
}

/**
 * Handles messages, many at once, until mqrun has no more.
 * @param {Handler} handle
 * @param {Hooks} [hooks]
 */
export function serve(handle, hooks) {
  return serveBatches(singly(handle), hooks);
}

/**
 * Like `serve`, for a consumer with `batch`.
 * @param {BatchHandler} handle
 * @param {Hooks} [hooks]
 */
export async function serveBatches(handle, hooks = {}) {
  // The real stdout is kept for answers, and console.log goes to mqrun's log.
  const write = process.stdout.write.bind(process.stdout);
  process.stdout.write = process.stderr.write.bind(process.stderr);
  /** @param {object} fields */
  const say = (fields) => write(`${JSON.stringify(fields)}\n`);
  /** @type {Map<number, {controller: AbortController, done: Promise<unknown>}>} */
  const running = new Map();

  await hooks.setup?.();
  try {
    // An earlier print may have left its line open.
    write("\n");
    say({ ready: true, accepts: ["cancel", "drain"] });
    for await (const line of lines()) {
      const fields = JSON.parse(line);
      if ("delivery" in fields) {
        const controller = new AbortController();
        const done = answer(handle, fields, controller.signal, say).finally(() => running.delete(fields.delivery));
        running.set(fields.delivery, { controller, done });
      } else if ("cancel" in fields) {
        running.get(fields.cancel)?.controller.abort();
      } else if ("draining" in fields) {
        hooks.draining?.(fields.draining);
      }
    }
    await Promise.all([...running.values()].map(({ done }) => done));
  } finally {
    await hooks.close?.();
  }
}

/**
 * @param {BatchHandler} handle
 * @param {Record<string, any>} fields
 * @param {AbortSignal} signal
 * @param {(fields: object) => unknown} say
 */
async function answer(handle, fields, signal, say) {
  const { delivery } = fields;
  /** @type {Record<string, any>[]} */
  const all = fields.messages ?? [fields];
  // A whole batch shares it.
  setMaxListeners(0, signal);
  const messages = all.map(({ id, topic, tag, keys, attempt, sent_at, properties, body, body_base64 }, index) => {
    /** @type {Message["log"]} */
    const log = (text, level = "info") => void say({ delivery, index, log: text, level });
    const sentAt = new Date(sent_at);
    const bytes = body ?? Buffer.from(body_base64, "base64");
    return new Message(bytes, { id, topic, tag, keys, attempt, sentAt, properties, signal, log });
  });
  const said = await attempt(handle, messages);
  if (!Array.isArray(said)) say({ delivery, ...said });
  else say(fields.messages ? { delivery, outcomes: said } : { delivery, ...said[0] });
}

// readline would also end a line at U+2028, which JSON may hold.
async function* lines() {
  let rest = "";
  for await (const chunk of process.stdin.setEncoding("utf8")) {
    const parts = chunk.split("\n");
    parts[0] = rest + parts[0];
    rest = parts.pop();
    yield* parts;
  }
}
