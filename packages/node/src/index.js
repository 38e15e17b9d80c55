// Write a worker for mqrun. `npm run types` writes the files in ../types from the comments here.
export { Dead, Message, Retry } from "./message.js";
export { run, runBatch, serve, serveBatches } from "./worker.js";

/** @typedef {import("./message.js").Result} Result */
/** @typedef {import("./message.js").SendOptions} SendOptions */
/** @typedef {import("./worker.js").Hooks} Hooks */
