/**
 * For a unit test: runs a handler as a worker would.
 * @param {Handler} handle
 * @param {Message} message
 */
export function run(handle: Handler, message: Message): Promise<import("./message.js").Result>;
/**
 * Like `run`, for a batch handler.
 * @param {BatchHandler} handle
 * @param {Message[]} messages
 */
export function runBatch(handle: BatchHandler, messages: Message[]): Promise<import("./message.js").Result[]>;
/**
 * Handles messages, many at once, until mqrun has no more.
 * @param {Handler} handle
 * @param {Hooks} [hooks]
 */
export function serve(handle: Handler, hooks?: Hooks): Promise<void>;
/**
 * Like `serve`, for a consumer with `batch`.
 * @param {BatchHandler} handle
 * @param {Hooks} [hooks]
 */
export function serveBatches(handle: BatchHandler, hooks?: Hooks): Promise<void>;
export type Result = import("./message.js").Result;
export type Handler = (message: Message) => unknown;
/**
 * Nothing to ack all, or an error or null for each message.
 */
export type Errors = void | (Error | null | undefined)[];
export type BatchHandler = (messages: Message[]) => Errors | Promise<Errors>;
export type Hooks = {
    /**
     * Awaited before the worker is ready.
     */
    setup?: (() => unknown) | undefined;
    /**
     * Awaited after the last handler.
     */
    close?: (() => unknown) | undefined;
    /**
     * Gets true when the consumer begins to drain, and false when
     * it runs again.
     */
    draining?: ((isDraining: boolean) => unknown) | undefined;
};
import { Message } from "./message.js";
