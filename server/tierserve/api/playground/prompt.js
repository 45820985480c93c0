// The prompt and its settings, which the first two panels share.

import { byId, element } from "./dom.js";

const SHOWN_CHARACTERS = 60;

export const answerLength = () => byId("length").valueAsNumber;

export function promptBody() {
  const seed = Math.floor(Math.random() * 2 ** 31);
  const temperature = byId("temperature").valueAsNumber;
  // Answers run to their full length, so that speeds compare and the forecasts apply.
  return { prompt: byId("prompt").value, min_tokens: answerLength(), max_tokens: answerLength(), temperature, seed };
}

// The end of the prompt, to stand before the text that continues it.
export function leadIn(prompt) {
  const characters = [...prompt];
  const cut = characters.length > SHOWN_CHARACTERS ? "…" : "";
  return element("span", "given", cut + characters.slice(-SHOWN_CHARACTERS).join(""));
}
