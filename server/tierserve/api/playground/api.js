// Talks to the server that served this page. Every error that leaves here has a message fit to show.

import { byId } from "./dom.js";

const ROOT = new URL("..", import.meta.url);
const STORED_KEY = "tierserve-api-key";

function askForKey(refused) {
  const dialog = byId("key-dialog");
  dialog.querySelector(".error").textContent = refused ? "The server did not accept that key." : "";
  dialog.returnValue = byId("key").value = "";
  dialog.showModal();
  return new Promise((resolve, reject) => {
    dialog.onclose = () =>
      dialog.returnValue
        ? resolve(byId("key").value.trim())
        : reject(new Error("This server needs an API key. Press any button to enter it."));
  });
}

// A broken connection rejects with a TypeError, in words that differ by browser and explain little.
export const orLost = (promise) =>
  promise.catch((error) => {
    throw error instanceof TypeError ? new Error("The server cannot be reached. Check that it is still running.") : error;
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
      throw new Error(reply?.error?.message ?? `The server answered with status ${response.status}. Try again soon.`);
    }
    sessionStorage.setItem(STORED_KEY, await askForKey(Boolean(key)));
  }
}

export const fetchJson = async (path, body, signal) => orLost((await request(path, body, signal)).json());
