// Talks to the server that served this page. Every error that leaves here has a message fit to show.

import { byId, labelOf } from "./dom.js";

const ROOT = new URL("..", import.meta.url);
const STORED_KEY = "tierserve-api-key";

// The id of the page's input for each of the API's fields, so that an error can name it as the page does.
const FIELDS = { max_tokens: "length", max_completion_tokens: "length", latency_budget_ms: "budget-ms", temperature: "temperature" };
const OWN_WORDS = {
  loading: "The model is still loading.",
  draining: "The server is shutting down.",
  unreachable: "The server cannot be reached. Check that it is still running.",
  no_key: "This server needs an API key. Press any button to enter it.",
};

const failure = (code, message = OWN_WORDS[code]) => Object.assign(new Error(message), { code });

// From the `error` object of a reply or of an event in a stream.
export function serverError({ code, message }) {
  const labelled = message.replace(/\w+/g, (word) => (Object.hasOwn(FIELDS, word) ? labelOf(byId(FIELDS[word])) : word));
  return failure(code, OWN_WORDS[code] ?? labelled);
}

let asking; // requests that are refused together share one dialog

function askForKey(refused) {
  const dialog = byId("key-dialog");
  dialog.querySelector(".error").textContent = refused ? "The server did not accept that key." : "";
  dialog.returnValue = byId("key").value = "";
  dialog.showModal();
  return new Promise((resolve, reject) => {
    dialog.onclose = () => (dialog.returnValue ? resolve(byId("key").value.trim()) : reject(failure("no_key")));
  }).finally(() => (asking = undefined));
}

// A broken connection rejects with a TypeError, in words that differ by browser and explain little.
export const orLost = (promise) =>
  promise.catch((error) => {
    throw error instanceof TypeError ? failure("unreachable") : error;
  });

export async function request(path, body, signal) {
  for (;;) {
    const key = sessionStorage.getItem(STORED_KEY);
    const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
    const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
    const response = await orLost(fetch(new URL(path, ROOT), options));
    if (response.ok) return response;
    if (response.status !== 401) {
      const reply = await response.json().catch(() => null);
      if (reply?.error?.message) throw serverError(reply.error);
      throw failure("proxy", `The server answered with status ${response.status}. Try again soon.`);
    }
    sessionStorage.setItem(STORED_KEY, await (asking ??= askForKey(Boolean(key))));
  }
}

export const fetchJson = async (path, body, signal) => orLost((await request(path, body, signal)).json());
