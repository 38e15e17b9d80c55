// The conformance suite's worker. Each body says what to do, and a success sends an echo of the message.
import process from "node:process";
import { setTimeout } from "node:timers/promises";
import { Dead, Retry, serve, serveBatches } from "mqrun";

let draining = false;

async function handle(message) {
  const { id, topic, attempt, tag, keys, signal } = message;
  const verb = message.body.toString();
  if (verb === "later" && attempt === 1) throw new Retry("not yet", { delayMs: 1000 });
  if (verb === "throw" && attempt === 1) throw new Error("it broke");
  if (verb === "dead") throw new Dead("told to die");
  if (verb === "json") message.json();
  if (verb === "drain" || (verb === "hang" && attempt === 1)) {
    message.log("it waits", "warn");
    while (!(verb === "drain" && draining)) await setTimeout(10, null, { signal });
  }
  const properties = { ...message.properties, id, topic, attempt, pid: process.pid, sent_at: +message.sentAt };
  message.send("echoes", message.body, { tag, keys, properties });
  console.log('{"ready": true} is only a print');
}

function handleBatch(messages) {
  if (messages.length > 1 && messages.some(({ body }) => body.toString() === "whole")) throw new Error("the batch broke");
  if (messages.some(({ body }) => body.toString() === "sort")) messages.reverse();
  return Promise.all(messages.map((message) => handle(message).catch((error) => error)));
}

const hooks = {
  setup: () => console.log("set up"),
  close: () => console.log("closed"),
  draining: (isDraining) => console.log(`draining is ${(draining = isDraining)}`),
};
await (process.env.BATCH ? serveBatches(handleBatch, hooks) : serve(handle, hooks));
