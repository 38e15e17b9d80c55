// What a handler gets, and what it can say.
import { Buffer } from "node:buffer";
import { TextDecoder, inspect } from "node:util";

/** @typedef {"debug" | "info" | "warn" | "error"} Level */

/**
 * @typedef {object} SendOptions
 * @property {string} [broker] The consumer's, by default.
 * @property {string} [tag]
 * @property {string[]} [keys]
 * @property {Record<string, string>} [properties]
 * @property {number} [delayMs]
 * @property {string} [exchange] On RabbitMQ.
 * @property {string} [routingKey] On RabbitMQ.
 */

/**
 * What mqrun is told about one message. The fields are those of the worker protocol.
 * @typedef {object} Result
 * @property {"ack" | "retry" | "dead"} outcome
 * @property {string} [error]
 * @property {string} [delay]
 * @property {Record<string, unknown>[]} [send]
 */

/** Dead-letters the message now. Any other error retries it. */
export class Dead extends Error {}

/** Retries the message with no stack in the log, after `delayMs` if that is given. */
export class Retry extends Error {
  /**
   * @param {string} reason
   * @param {ErrorOptions & {delayMs?: number}} [options]
   */
  constructor(reason, options = {}) {
    super(reason, options);
    this.delayMs = options.delayMs;
  }
}

const utf8 = new TextDecoder("utf-8", { fatal: true });
/** @type {WeakMap<Message, Record<string, unknown>[]>} */
const followUps = new WeakMap();

/** @param {number | undefined} millis */
const duration = (millis) => (millis === undefined ? undefined : `${Math.max(0, Math.round(millis))}ms`);

/** One message. A test can make its own, as in `new Message("hello", { tag: "paid" })`. */
export class Message {
  id = "test";
  topic = "test";
  /** @type {string | null} */
  tag = null;
  /** @type {string[]} */
  keys = [];
  attempt = 1;
  sentAt = new Date();
  /** @type {Record<string, string>} */
  properties = {};
  /**
   * Writes one event to mqrun's log, with this message's id.
   * @type {(text: string, level?: Level) => void}
   */
  log = (text) => console.log(text);

  /**
   * @param {string | Buffer} body
   * @param {Partial<Message>} [fields]
   */
  constructor(body, fields = {}) {
    /** @type {Buffer} */
    this.body = typeof body === "string" ? Buffer.from(body) : body;
    /**
     * Aborted when its timeout or the grace period is over. The handler should then throw.
     * @type {AbortSignal}
     */
    this.signal = fields.signal ?? new AbortController().signal;
    Object.assign(this, fields);
  }

  /** The body as text. Throws Dead if it is not UTF-8, since no retry would change it. */
  text() {
    try {
      return utf8.decode(this.body);
    } catch (cause) {
      throw new Dead("the body is not UTF-8", { cause });
    }
  }

  /** The body as JSON. Throws Dead if it is not, since no retry would change it. */
  json() {
    const text = this.text();
    try {
      return JSON.parse(text);
    } catch (cause) {
      throw new Dead(`the body is not JSON: ${cause}`, { cause });
    }
  }

  /**
   * Has mqrun send this once the handler has succeeded, and before the ack.
   * @param {string} topic
   * @param {string | Uint8Array} body
   * @param {SendOptions} [options]
   */
  send(topic, body, options = {}) {
    if (typeof body !== "string" && !(body instanceof Uint8Array)) {
      throw new TypeError("a body is a string or bytes; use JSON.stringify");
    }
    const { delayMs, routingKey, ...rest } = options;
    const content = typeof body === "string" ? { body } : { body_base64: Buffer.from(body).toString("base64") };
    const all = followUps.get(this) ?? [];
    all.push({ topic, ...content, ...rest, delay: duration(delayMs), routing_key: routingKey });
    followUps.set(this, all);
  }
}

/**
 * @param {Message} message
 * @returns {Result}
 */
export const success = (message) => ({ outcome: "ack", send: followUps.get(message) });

/**
 * @param {Message} message
 * @param {unknown} error
 * @returns {Result}
 */
export function failure(message, error) {
  if (error instanceof Dead) return { outcome: "dead", error: error.message };
  if (error instanceof Retry) return { outcome: "retry", error: error.message, delay: duration(error.delayMs) };
  message.log(inspect(error), "error");
  return { outcome: "retry", error: error instanceof Error ? String(error) : inspect(error) };
}
