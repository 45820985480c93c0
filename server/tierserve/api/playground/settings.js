// The settings that the panels share, and the request that they make of a prompt or a conversation.

import { fetchJson } from "./api.js";
import { byId, labelOf, numberIn, rounded } from "./dom.js";

const DEFAULTS = {
  chat: { prompt: "Why is the sky blue? Answer in two sentences.", tokens: 256 },
  text: { prompt: "Once upon a time, a little fox found", tokens: 80 },
};
const THINKING_SHARE = 0.5; // of an answer's tokens, or a model that reasons could use them all and never answer

const [mode, length, prompt, reasoning] = ["mode", "length", "prompt", "reasoning"].map(byId);

export const isChat = () => mode.value === "chat";

const canReason = () => isChat() && !reasoning.parentElement.hidden;

export const answerLength = () => Math.min(length.valueAsNumber, length.max || Infinity);

export function fitSettings({ chat, reasons, context }) {
  reasoning.parentElement.hidden = !reasons;
  mode.value = chat ? "chat" : "text";
  length.max = context - 1; // a prompt has at least one token
  if (length.valueAsNumber > length.max) length.value = length.max;
  byId("context").textContent = `A token is a word or part of one. Prompt and answer share a context of ${rounded(context)}.`;
}

// A field shows its default only until someone types in it.
export function applyMode() {
  const defaults = DEFAULTS[mode.value];
  prompt.defaultValue = defaults.prompt;
  const tokens = canReason() ? defaults.tokens / (1 - THINKING_SHARE) : defaults.tokens;
  length.defaultValue = Math.min(tokens, Math.ceil(length.max / 2) || Infinity);
  if (document.body.dataset.mode === mode.value) return;
  document.body.dataset.mode = mode.value;
  byId("panels")[isChat() ? "append" : "prepend"](byId("compare"));
}

// `input` is {prompt} or {messages}. The answer gets no more tokens than the context has left.
// `limit` names what will cut it off, should it run that far.
export async function requestFor(input, context, advice, signal) {
  const [wanted, temperature] = [numberIn(length), numberIn(byId("temperature"))];
  if (canReason()) input = { ...input, thinking_token_budget: reasoning.value === "on" ? Math.ceil(wanted * THINKING_SHARE) : 0 };
  const { count } = await fetchJson("tokenize", input, signal);
  const room = context - Math.max(count, 1);
  if (room < 1) {
    throw new Error(`There is no room for an answer: this takes ${rounded(count)} tokens, and the context holds ${rounded(context)}. ${advice}`);
  }
  const body = { ...input, max_tokens: Math.min(wanted, room), temperature, seed: Math.floor(Math.random() * 2 ** 31) };
  return { body, limit: room <= wanted ? "the end of the context" : labelOf(length) };
}

export function promptRequest(context, signal) {
  const input = isChat() ? { messages: [{ role: "user", content: prompt.value }] } : { prompt: prompt.value };
  return requestFor(input, context, `Shorten ${labelOf(prompt)}.`, signal);
}
