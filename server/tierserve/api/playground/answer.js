// Fetches one answer, as pieces of text that each name their tier.

import { fetchJson, orLost, request } from "./api.js";
import { pause } from "./dom.js";

// A quicker answer is over before the eye can follow it, and drawing each token would take CPU from a local server.
const WORTH_STREAMING_MS = 400;
const REPAINT_MS = 80;

// Calls onText(text, tier name) for each piece, and resolves to the routing report.
export const fetchAnswer = (body, expectedMs, signal, onText) =>
  (expectedMs < WORTH_STREAMING_MS ? whole : streamed)(body, signal, onText);

async function whole(body, signal, onText) {
  await pause(REPAINT_MS);
  const { choices } = await fetchJson("v1/completions", { ...body, return_token_ids: true }, signal);
  const [{ text, token_ids, routing }] = choices;
  let [tokens, start] = [0, 0];
  for (const segment of routing.segments) {
    tokens += segment.tokens;
    const written = { tokens: token_ids.slice(0, tokens) };
    const { length } = tokens < token_ids.length ? (await fetchJson("detokenize", written, signal)).prompt : text;
    onText(text.slice(start, length), segment.tier);
    start = length;
  }
  return routing;
}

async function streamed(body, signal, onText) {
  const response = await request("v1/completions", { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let routing;
  for (let read; !(read = await orLost(reader.read())).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      const [choice] = chunk.choices;
      if (choice?.text) onText(choice.text, chunk.tier);
      routing = choice?.routing ?? routing;
    }
  }
  if (!routing) throw new Error("The answer was cut off before its end. Try again.");
  return routing;
}
