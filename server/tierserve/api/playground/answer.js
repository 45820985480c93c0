// Fetches one answer, as pieces that each name their tier.

import { fetchJson, orLost, request, serverError } from "./api.js";
import { pause } from "./dom.js";

// A quicker answer is over before the eye can follow it, and drawing each token would take CPU from a local server.
const WORTH_STREAMING_MS = 400;
const REPAINT_MS = 80;

// Calls onPiece("text" or "reasoning", text, tier name) for each piece, and resolves to the choice, with its
// `finish_reason` and `routing`. A chat always streams: a whole one does not say which tier wrote which part.
export const fetchAnswer = (body, expectedMs, signal, onPiece) =>
  (expectedMs < WORTH_STREAMING_MS && !body.messages ? whole : streamed)(body, signal, onPiece);

async function whole(body, signal, onPiece) {
  await pause(REPAINT_MS);
  const [choice] = (await fetchJson("v1/completions", { ...body, return_token_ids: true }, signal)).choices;
  const { text, token_ids, routing } = choice;
  let [tokens, start] = [0, 0];
  for (const segment of routing.segments) {
    tokens += segment.tokens;
    const written = { tokens: token_ids.slice(0, tokens) };
    const { length } = tokens < token_ids.length ? (await fetchJson("detokenize", written, signal)).prompt : text;
    if (length > start) onPiece("text", text.slice(start, length), segment.tier);
    start = length;
  }
  return choice;
}

async function streamed(body, signal, onPiece) {
  const path = body.messages ? "v1/chat/completions" : "v1/completions";
  const response = await request(path, { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let last;
  for (let read; !(read = await orLost(reader.read())).done; ) {
    signal.throwIfAborted();
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw serverError(chunk.error);
      const [choice] = chunk.choices;
      const pieces = { reasoning: choice?.delta?.reasoning_content, text: choice?.text ?? choice?.delta?.content };
      for (const [kind, text] of Object.entries(pieces)) if (text) onPiece(kind, text, chunk.tier);
      if (choice?.routing) last = choice;
    }
  }
  if (!last) throw new Error("The answer was cut off before its end. Try again.");
  return last;
}
