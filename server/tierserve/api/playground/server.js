// Follows the server while it loads, restarts or changes its model.

import { fetchJson, request } from "./api.js";
import { byId, pause } from "./dom.js";
import { fetchTiers, isLadder } from "./tiers.js";

const POLL_MS = 1500;

let known; // what the server last said
let trouble; // why it did not answer last time

async function describe(signal) {
  // First a probe, which the server does not log as a failed request. A proxy need not pass it on.
  await request("ready", undefined, signal).catch((error) => {
    if (error.code !== "proxy") throw error;
  });
  const [model] = (await fetchJson("v1/models", undefined, signal)).data;
  const { backend, dtype, tiers } = await fetchTiers(signal);
  const context = model.max_model_len;
  const identity = JSON.stringify([model.id, context, tiers.map((tier) => [tier.name, tier.model, tier.dtype, tier.parameters])]);
  const { chat, reasons } = identity === known?.identity ? known : await fetchJson("playground.json", undefined, signal);
  const title = `${model.id} · ${backend} · ${isLadder(tiers) ? `a ladder of ${tiers.length}` : dtype}`;
  return { identity, started: model.created, title, tiers, context, chat, reasons };
}

function showTrouble({ code, message }) {
  const loading = code === "loading";
  byId("server").textContent = loading ? "Loading…" : "Not connected";
  byId("notice").classList.toggle("calm", loading);
  const words = code === "no_key" ? message : `${message} This page keeps trying.`;
  if (byId("notice").textContent !== words) byId("notice").textContent = words; // or it is read aloud again
}

// Asks the server what it serves, and calls onServer(server, whether the model is new) with the answer.
export async function connect(onServer, signal) {
  try {
    const server = await describe(signal);
    if (trouble || server.started !== known?.started) {
      for (const alert of document.querySelectorAll("main [role=alert]")) alert.textContent = "";
    }
    const changed = server.identity !== known?.identity;
    [known, trouble] = [server, undefined];
    byId("server").textContent = server.title;
    onServer(server, changed);
    return server;
  } catch (error) {
    if (!signal?.aborted) showTrouble((trouble = error));
    throw error;
  }
}

// Polling pauses while a panel is timing the server, and does not ask again for a key that was declined.
export async function follow(onServer, isBusy) {
  for (;;) {
    if (!known || !(isBusy() || document.hidden)) {
      if (trouble?.code !== "no_key") await connect(onServer).catch(() => {}); // `connect` has already shown the error
    }
    await pause(POLL_MS);
  }
}
