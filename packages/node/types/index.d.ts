export type Result = import("./message.js").Result;
export type SendOptions = import("./message.js").SendOptions;
export type Hooks = import("./worker.js").Hooks;
export { Dead, Message, Retry } from "./message.js";
export { run, runBatch, serve, serveBatches } from "./worker.js";
