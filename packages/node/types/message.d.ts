/**
 * @param {Message} message
 * @param {unknown} error
 * @returns {Result}
 */
export function failure(message: Message, error: unknown): Result;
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
export class Dead extends Error {
}
/** Retries the message with no stack in the log, after `delayMs` if that is given. */
export class Retry extends Error {
    /**
     * @param {string} reason
     * @param {ErrorOptions & {delayMs?: number}} [options]
     */
    constructor(reason: string, options?: ErrorOptions & {
        delayMs?: number;
    });
    delayMs: number | undefined;
}
/** One message. A test can make its own, as in `new Message("hello", { tag: "paid" })`. */
export class Message {
    /**
     * @param {string | Buffer} body
     * @param {Partial<Message>} [fields]
     */
    constructor(body: string | Buffer, fields?: Partial<Message>);
    id: string;
    topic: string;
    /** @type {string | null} */
    tag: string | null;
    /** @type {string[]} */
    keys: string[];
    attempt: number;
    sentAt: Date;
    /** @type {Record<string, string>} */
    properties: Record<string, string>;
    /**
     * Writes one event to mqrun's log, with this message's id.
     * @type {(text: string, level?: Level) => void}
     */
    log: (text: string, level?: Level) => void;
    /** @type {Buffer} */
    body: Buffer;
    /**
     * Aborted when its timeout or the grace period is over. The handler should then throw.
     * @type {AbortSignal}
     */
    signal: AbortSignal;
    /** The body as text. Throws Dead if it is not UTF-8, since no retry would change it. */
    text(): string;
    /** The body as JSON. Throws Dead if it is not, since no retry would change it. */
    json(): any;
    /**
     * Has mqrun send this once the handler has succeeded, and before the ack.
     * @param {string} topic
     * @param {string | Uint8Array} body
     * @param {SendOptions} [options]
     */
    send(topic: string, body: string | Uint8Array, options?: SendOptions): void;
}
export function success(message: Message): Result;
export type Level = "debug" | "info" | "warn" | "error";
export type SendOptions = {
    /**
     * The consumer's, by default.
     */
    broker?: string | undefined;
    tag?: string | undefined;
    keys?: string[] | undefined;
    properties?: Record<string, string> | undefined;
    delayMs?: number | undefined;
    /**
     * On RabbitMQ.
     */
    exchange?: string | undefined;
    /**
     * On RabbitMQ.
     */
    routingKey?: string | undefined;
};
/**
 * What mqrun is told about one message. The fields are those of the worker protocol.
 */
export type Result = {
    outcome: "ack" | "retry" | "dead";
    error?: string | undefined;
    delay?: string | undefined;
    send?: Record<string, unknown>[] | undefined;
};
import { Buffer } from "node:buffer";
